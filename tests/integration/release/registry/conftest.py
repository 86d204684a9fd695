from tests.fixtures.s3_servers import storage_directory  # noqa: F401 - a fixture
