instruction: The service `library` serves the file /motto on port 8000. Save it as /app/motto.
parser_name: pytest
max_agent_timeout_sec: 120
max_test_timeout_sec: 120
