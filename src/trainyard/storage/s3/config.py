"""Resolves the store's endpoint, region, CA bundle and proxy in the same order as the AWS SDKs."""

import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.request import getproxies, proxy_bypass

import certifi
from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from trainyard.errors import InputError

if TYPE_CHECKING:
    from botocore.session import Session

#: The environment variables that set the endpoint, in order of precedence.
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")

_ENDPOINT_PATTERN = re.compile(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?/*", re.IGNORECASE)
_REGION_PATTERN = re.compile(r"[a-z0-9]([\w-]{0,61}[a-z0-9])?", re.IGNORECASE | re.ASCII)
_CA_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
_PROFILE_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}


def read_environment() -> dict[str, str]:
    """Return the non-empty variables that affect `S3Config`, with whitespace stripped.

    A Kubernetes secret that was created from a file usually ends in a newline.
    """
    names = [
        name
        for name in os.environ
        if name.startswith("AWS_") or name.lower().endswith("_proxy") or name in ("HOME", *_CA_BUNDLE_VARIABLES)
    ]
    return {name: value for name in names if (value := os.environ[name].strip())}


def get_endpoint_variable(environment: Mapping[str, str]) -> str | None:
    """Return the value of the first of `ENDPOINT_VARIABLES` that is set in `environment`."""
    return next(filter(None, map(environment.get, ENDPOINT_VARIABLES)), None)


@dataclass(frozen=True)
class S3Config:
    """The connection settings of an S3 store."""

    endpoint: Url
    #: None only for Amazon S3, where the SDK then queries each bucket's region.
    region: str | None
    ca_bundle: str
    proxy: Url | None = field(repr=False)
    #: Whether a variable or the profile names the endpoint. If not, the endpoint is Amazon S3's for the region.
    has_explicit_endpoint: bool

    @classmethod
    def load(cls, environment: Mapping[str, str]) -> Self:
        """Resolve the settings from `environment` and the AWS profile.

        Raise `InputError` if a setting is invalid, or if neither an endpoint nor a region is set.
        """
        profile, configured_endpoint = _read_profile(environment)

        def get_setting(name: str) -> str | None:
            return environment.get(f"AWS_{name.upper()}") or profile.get(name)

        def is_enabled(name: str) -> bool:
            return str(get_setting(name)).lower() == "true"

        region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or profile.get("region")
        if region and not _REGION_PATTERN.fullmatch(region):
            raise InputError(f"the region {region!r} (AWS_REGION or the profile's region) must look like us-east-1")
        explicit_endpoint = None if is_enabled("ignore_configured_endpoint_urls") else configured_endpoint
        if explicit_endpoint:
            endpoint = _parse_endpoint(explicit_endpoint)
        elif region:
            service = "s3-fips" if is_enabled("use_fips_endpoint") else "s3"
            dualstack_suffix = ".dualstack" if is_enabled("use_dualstack_endpoint") else ""
            domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
            endpoint = _parse_endpoint(f"https://{service}{dualstack_suffix}.{region}.{domain}")
        else:
            raise InputError("set AWS_ENDPOINT_URL to the store's endpoint, or AWS_REGION for Amazon S3")
        ca_bundles = [get_setting("ca_bundle"), *map(environment.get, _CA_BUNDLE_VARIABLES), certifi.where()]
        return cls(
            endpoint=endpoint,
            # Without a region the SDK queries the bucket's region, which scoped credentials may not permit.
            region=region or (None if str(endpoint.host).endswith(".amazonaws.com") else "us-east-1"),
            ca_bundle=next(filter(None, ca_bundles)),
            proxy=_find_proxy(endpoint),
            has_explicit_endpoint=bool(explicit_endpoint),
        )


def has_explicit_endpoint() -> bool:
    """Return whether an environment variable or the AWS profile sets a valid endpoint."""
    try:
        return S3Config.load(read_environment()).has_explicit_endpoint
    except InputError:
        return False


def has_profile(environment: Mapping[str, str]) -> bool:
    """Return whether an AWS profile may apply. Without a profile, botocore often need not be imported."""
    paths = (environment.get(name, default) for name, default in _PROFILE_FILES.items())
    # Path.expanduser raises for a user without a home directory, which is common in a pod.
    return bool(_get_profile_name(environment)) or any(Path(os.path.expanduser(path)).is_file() for path in paths)  # noqa: PTH111


def create_session(environment: Mapping[str, str]) -> "Session":
    """Create a botocore session for the profile that `environment` selects."""
    from botocore.session import Session

    # botocore would treat an empty AWS_PROFILE as a profile name.
    return Session(session_vars={"profile": (None, None, _get_profile_name(environment), None)})


def _get_profile_name(environment: Mapping[str, str]) -> str | None:
    return environment.get("AWS_PROFILE") or environment.get("AWS_DEFAULT_PROFILE")


def _read_profile(environment: Mapping[str, str]) -> tuple[dict[str, str], str | None]:
    """Return the profile's settings, and the endpoint for S3 that the variables or the profile name."""
    if not has_profile(environment):
        return {}, get_endpoint_variable(environment)
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError, ConfigParseError

    session = create_session(environment)
    try:
        profile = session.get_scoped_config()
        return profile, ConfiguredEndpointProvider(session.full_config, profile, "s3", environment).provide()
    except ConfigParseError as error:
        raise InputError(f"{error}. The file must be an INI file without a byte order mark or a repeated key") from None
    except BotoCoreError as error:
        raise InputError(f"cannot read the AWS profile: {error}") from None


def _parse_endpoint(text: str) -> Url:
    match = _ENDPOINT_PATTERN.fullmatch(text)
    if not match or int(match["port"] or 0) > 65535:
        raise InputError(
            f"the store's endpoint ({', '.join(ENDPOINT_VARIABLES)} or the profile's endpoint_url) must look like "
            "http://host:9000 or https://host, with no path or password"
        )
    return parse_url(text.rstrip("/"))


def _find_proxy(endpoint: Url) -> Url | None:
    """Apply HTTP_PROXY, HTTPS_PROXY and NO_PROXY to `endpoint`."""
    if not (text := getproxies().get(str(endpoint.scheme), "").strip()):
        return None
    from requests.utils import should_bypass_proxies

    # In NO_PROXY, urllib matches an IP address with a port, and requests matches the CIDR ranges that clusters list.
    if proxy_bypass(str(endpoint.netloc)) or should_bypass_proxies(endpoint.url, no_proxy=None):
        return None
    try:
        proxy = parse_url(text if "://" in text else f"http://{text}")
    except LocationParseError:
        proxy = Url()
    # A proxy on another host cannot reach this machine's loopback interface, where a forwarded port is.
    if is_loopback(endpoint) and not is_loopback(proxy):
        return None
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise InputError(f"{str(endpoint.scheme).upper()}_PROXY must look like http://[user:password@]host:3128")
    return proxy


def is_loopback(url: Url) -> bool:
    try:
        return ipaddress.ip_address(str(url.host).strip("[]")).is_loopback
    except ValueError:
        return url.host == "localhost"
