"""The DynamoDB backend."""
