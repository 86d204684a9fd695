"""Finds the store's credentials in the same order as the AWS SDKs, and keeps them out of error messages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from minio.credentials import Credentials, Provider

from trainyard.errors import InputError
from trainyard.storage.s3.config import create_session, has_profile

CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ROLE_VARIABLES = {
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
}
_MIN_REDACTED_LENGTH = 8  # a shorter key, such as KFP's "minio", is also a word in the message
_TRANSIENT_STS_CODES = {"IDPCommunicationError", "Throttling", "ThrottlingException", "TooManyRequestsException"}


class CredentialsUnavailableError(Exception):
    """The service that issues temporary credentials failed. The request can be retried."""


class CredentialsProvider(Provider):
    """Provides the current credentials to the SDK, and records them for `redact`."""

    def __init__(self, get_credentials: Callable[[], Credentials]) -> None:
        self._get_credentials = get_credentials
        self._secrets: frozenset[str] = frozenset()

    def retrieve(self) -> Credentials:
        credentials = self._get_credentials()
        self._secrets |= {credentials.access_key, credentials.secret_key, credentials.session_token or ""}
        return credentials

    def redact(self, message: str) -> str:
        """Remove credentials from `message`, since a store's error may quote the request."""
        for secret in self._secrets:
            if len(secret) >= _MIN_REDACTED_LENGTH:
                message = message.replace(secret, "<redacted>")
        return message


def find_credentials(environment: Mapping[str, str], region: str | None) -> CredentialsProvider | None:
    """Return the provider of the first configured source, or None for anonymous access.

    Unlike the AWS SDKs, this queries the instance metadata service only if AWS_EC2_METADATA_DISABLED is `false`.

    Raises:
        InputError: The source is misconfigured, or has rejected the request.
        CredentialsUnavailableError: The source failed in a way that can be retried.
    """
    if "AWS_ACCESS_KEY_ID" in environment:
        credentials = _read_key_variables(environment)
        return CredentialsProvider(lambda: credentials)
    uses_instance_role = environment.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
    if uses_instance_role or environment.keys() & _ROLE_VARIABLES or has_profile(environment):
        return _find_with_botocore(environment, region, uses_instance_role)
    return None


def _read_key_variables(environment: Mapping[str, str]) -> Credentials:
    if "AWS_SECRET_ACCESS_KEY" not in environment:
        raise InputError("AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not")
    return _validate_keys({name: environment.get(name) for name in CREDENTIAL_VARIABLES})


def _validate_keys(keys: Mapping[str, str | None]) -> Credentials:
    """Validate and convert `keys`: the access key, secret key and session token, in that order, by setting name."""
    for name, value in keys.items():
        if value and not (value.isascii() and value.isprintable()):
            raise InputError(f"{name} contains a line break, or another character that is not printable ASCII")
    access_key, secret_key, session_token = keys.values()
    if not (access_key and secret_key):
        raise InputError("the AWS profile has an empty aws_access_key_id or aws_secret_access_key")
    return Credentials(access_key, secret_key, session_token)


def _find_with_botocore(
    environment: Mapping[str, str], region: str | None, uses_instance_role: bool
) -> CredentialsProvider | None:
    from botocore.config import Config
    from botocore.credentials import create_credential_resolver

    session = create_session(environment)
    # AWS_ENDPOINT_URL also applies to STS, but a pod's service account token must not be sent to the store.
    should_ignore_endpoints = "AWS_WEB_IDENTITY_TOKEN_FILE" in environment and "AWS_ENDPOINT_URL_STS" not in environment
    if should_ignore_endpoints:
        session.set_config_variable("ignore_configured_endpoint_urls", True)
    session.set_default_client_config(Config(connect_timeout=5, read_timeout=30, retries={"max_attempts": 0}))
    with _translate_errors():
        resolver = create_credential_resolver(session, region_name=region)
        if not uses_instance_role:
            resolver.remove("iam-role")
        source = resolver.load_credentials()
    if source is None:
        if uses_instance_role:
            raise CredentialsUnavailableError("the instance metadata service returned no credentials")
        return None

    def get_credentials() -> Credentials:
        with _translate_errors():
            keys = source.get_frozen_credentials()  # refreshes temporary credentials before they expire
        return _validate_keys(
            {
                "aws_access_key_id": keys.access_key,
                "aws_secret_access_key": keys.secret_key,
                "aws_session_token": keys.token,
            }
        )

    return CredentialsProvider(get_credentials)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Replace botocore's errors, whose messages may quote a token, a response or a program's output."""
    from botocore import exceptions
    from botocore.parsers import ResponseParserError

    prefix = "cannot get AWS credentials"
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response["Error"].get("Code")
        is_transient = code in _TRANSIENT_STS_CODES or error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
        error_type = CredentialsUnavailableError if is_transient else InputError
        raise error_type(f"{prefix}: {error.operation_name} failed with {code}") from None
    except exceptions.CredentialRetrievalError as error:
        provider = error.kwargs["provider"]
        if provider == "custom-process":
            raise InputError(f"{prefix}: the profile's credential_process failed; run it to see its error") from None
        raise CredentialsUnavailableError(f"{prefix} from the provider {provider}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, ResponseParserError) as error:
        raise CredentialsUnavailableError(f"{prefix}: {type(error).__name__}") from None
    except (exceptions.SSOError, exceptions.TokenRetrievalError):
        raise InputError(f"{prefix}: the SSO session is missing or has expired; run `aws sso login`") from None
    except (exceptions.BotoCoreError, OSError) as error:  # these messages name only a setting or a file
        raise InputError(f"{prefix}: {error}") from None
    except (ValueError, LookupError, RuntimeError) as error:
        raise InputError(f"{prefix}: the credential source is invalid ({type(error).__name__})") from None
