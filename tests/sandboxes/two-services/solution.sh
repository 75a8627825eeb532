wget -q -O /app/motto http://library:8000/motto
