# The guides' test reads a node's .env file with Docker Compose itself.
system: .cache/docker-compose/installed
