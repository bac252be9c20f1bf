"""Clients for S3, GCS and Azure, and the GDAL options that reach the same endpoint."""

import os
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from tsdehaze.core.errors import OptionError
from tsdehaze.core.extras import describe_install

_RETRY_CONFIG = {
    "max_retries": 10,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=5), "base": 2},
}
# `timeout` bounds an entire download, and `read_timeout` a stall.
_CLIENT_OPTIONS = {"timeout": timedelta(days=1), "read_timeout": timedelta(minutes=1)}
_CREDENTIAL_LIFETIME = timedelta(minutes=10)  # botocore renews credentials at least this long before expiry

type _Environment = tuple[tuple[str, str], ...]


def has_object_client() -> bool:
    return bool(find_spec("obstore") and find_spec("botocore"))


def get_client(scheme: str, bucket: str) -> Any:
    """Return an obstore store, which is shared until the provider's environment variables change."""
    return _create_client(scheme, bucket, _read_environment())


def get_gdal_s3_options() -> dict[str, str]:
    """GDAL finds credentials itself, but ignores the endpoint settings of the AWS SDKs."""
    endpoint, region = _resolve_s3_location(_read_environment())
    options = {"AWS_REGION": region} if region else {}
    if endpoint:
        protocol, _, host = endpoint.rstrip("/").partition("://")
        is_secure = "YES" if protocol == "https" else "NO"
        options |= {"AWS_S3_ENDPOINT": host, "AWS_HTTPS": is_secure, "AWS_VIRTUAL_HOSTING": "FALSE"}
    return {key: value for key, value in options.items() if key not in os.environ}


def _read_environment() -> _Environment:
    return tuple(
        (key, os.environ[key]) for key in os.environ if key.startswith(("AWS_", "GOOGLE_", "AZURE_"))
    )


def _is_enabled(variable: str, default: str) -> bool:
    return os.environ.get(variable, default).upper() not in ("NO", "FALSE", "OFF", "0")


@lru_cache(maxsize=8)
def _resolve_s3_location(environment: _Environment) -> tuple[str | None, str | None]:
    """Return the endpoint URL and the region, each None unless configured."""
    variables, profile = dict(environment), {}
    if find_spec("botocore"):
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        try:
            session = Session()
            profile = session.get_scoped_config()
        except BotoCoreError as error:
            raise OptionError(f"The AWS configuration cannot be used ({error}); check AWS_PROFILE.") from None
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        profile = {**profile, **services.get("s3", {})}
    if (endpoint := variables.get("AWS_S3_ENDPOINT")) and "://" not in endpoint:  # GDAL's variable
        endpoint = f"{'https' if _is_enabled('AWS_HTTPS', 'YES') else 'http'}://{endpoint}"
    endpoint = endpoint or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
    region = variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
    return endpoint or profile.get("endpoint_url"), region or profile.get("region")


@lru_cache(maxsize=32)
def _create_client(scheme: str, bucket: str, environment: _Environment) -> Any:
    if not has_object_client():
        raise OptionError(f"{scheme}://{bucket} needs object storage support; {describe_install('cloud')}.")
    from obstore.store import from_url

    options: dict[str, Any] = {"client_options": dict(_CLIENT_OPTIONS), "retry_config": _RETRY_CONFIG}
    if scheme == "s3":
        endpoint, region = _resolve_s3_location(environment)
        options["config"] = {"region": region or "us-east-1"}
        if endpoint:
            options["config"]["endpoint"] = endpoint
            options["client_options"]["allow_http"] = endpoint.startswith("http://")
        if _is_enabled("AWS_NO_SIGN_REQUEST", "NO"):
            options["config"]["skip_signature"] = True
        else:
            options["credential_provider"] = _create_credential_provider(bucket)
    return from_url(f"{scheme}://{bucket}", **options)


def _create_credential_provider(bucket: str) -> Any:
    """obstore alone reads neither profiles nor SSO sessions."""
    from botocore.session import Session

    if (credentials := Session().get_credentials()) is None:
        raise OptionError(
            f"No AWS credentials were found for s3://{bucket}; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_NO_SIGN_REQUEST=YES for a public bucket."
        )

    def get_credentials() -> dict[str, object]:
        access_key, secret_key, token, *_ = credentials.get_frozen_credentials()
        return {
            "access_key_id": access_key,
            "secret_access_key": secret_key,
            "token": token,
            "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFETIME,
        }

    return get_credentials
