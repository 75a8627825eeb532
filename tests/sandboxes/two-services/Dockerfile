FROM debian:bookworm
COPY greeting /etc/greeting
