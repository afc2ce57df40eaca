"""Tell a passing failure to fetch AWS credentials from having none."""

from __future__ import annotations

import os
import time

from shardline.sources.storage.backends.base import Failure

# Seconds of trying, where credentials have never worked. botocore reports an instance's metadata service that is
# busy just as it does a machine without credentials.
_WITHOUT_SOURCE, _WITH_SOURCE = 5.0, 30.0
_FETCHES = ("AssumeRole", "GetRoleCredentials", "CreateToken")
_BUSY = ("Throttling", "ThrottlingException", "RequestLimitExceeded", "SlowDownException", "IDPCommunicationError")

_have_worked: set[str] = set()  # a forked worker inherits it


class NoCredentials(Failure):
    """None of botocore's sources had any."""


class Credentials:
    """What is known of the credentials that one set of storage options, named by `key`, leads to."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._failing_since: float | None = None

    def worked(self) -> None:
        _have_worked.add(self._key)

    def failure(self, error: BaseException) -> Failure | None:
        """What `error` means, if it is about fetching credentials. Its text may quote them, so none is kept."""
        error = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error  # s3fs wraps it
        kind = type(error).__name__
        if kind == "NoCredentialsError":
            can_come = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
            return NoCredentials(
                "no AWS credentials were found. Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or for a public bucket pass "
                'storage_options={"anon": True}',
                status=403,
                transient=self._is_patient(_WITHOUT_SOURCE if can_come else 0.0),
            )
        if kind in ("CredentialRetrievalError", "MetadataRetrievalError"):
            source = getattr(error, "kwargs", {}).get("provider", "the metadata service")
            reason = f"AWS credentials could not be fetched from {source}. `aws sts get-caller-identity` shows why"
            return Failure(reason, transient=self._is_patient(_WITH_SOURCE))
        if kind == "RuntimeError" and "credentials are still expired" in str(error):
            return Failure(
                "the AWS credentials that were fetched have expired", transient=self._is_patient(_WITH_SOURCE)
            )
        if getattr(error, "operation_name", "").startswith(_FETCHES):
            code = getattr(error, "response", {}).get("Error", {}).get("Code")
            if code in _BUSY:
                return Failure(f"AWS credentials could not be fetched ({code})", transient=True)
        return None

    def _is_patient(self, seconds: float) -> bool:
        """The time counts over all requests, so that each of a listing's does not wait anew."""
        self._failing_since = self._failing_since or time.monotonic()
        return self._key in _have_worked or time.monotonic() - self._failing_since < seconds
