"""The gRPC server of both services: listening, authorization, error mapping, health, reflection and shutdown."""
