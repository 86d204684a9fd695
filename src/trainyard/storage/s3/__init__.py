"""The S3 storage backend. The MinIO SDK sends the requests, and botocore reads AWS profiles and roles."""
