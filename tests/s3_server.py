"""SeaweedFS on loopback, behind a proxy that records requests and injects failures."""

import json
import os
import shutil
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress
from urllib.request import urlopen

import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from tests import s3_proxy
from tests.processes import start_process, wait_until
from tests.s3_proxy import LOOPBACK, Proxy
from tsdehaze.core.object_clients import get_gdal_s3_options

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
BUCKET = "imagery"


def create_environment(port, directory):
    """The endpoint and dummy keys. No client may read the user's files or ask a metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": str(directory / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(directory / "no-credentials"),
        "CPL_AWS_CREDENTIALS_FILE": str(directory / "no-credentials"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": f"http://{LOOPBACK}:{port}",  # obstore's
        "CPL_AWS_EC2_API_ROOT_URL": f"http://{LOOPBACK}:{port}",  # GDAL's
        "CPL_AWS_WEB_IDENTITY_ENABLE": "NO",
        "CPL_GCE_SKIP": "YES",
        # A request for any other host would end at the proxy, which forwards only to the server.
        **dict.fromkeys(
            ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), f"http://{LOOPBACK}:{port}"
        ),
        "NO_PROXY": LOOPBACK,
        "no_proxy": LOOPBACK,
        "XDG_CACHE_HOME": str(directory / "cache"),
    }


@contextmanager
def start_s3_server(directory):
    """Yield the proxy and a botocore client that bypasses it. The environment points to the proxy meanwhile."""
    if not (program := shutil.which("weed")):
        pytest.skip("SeaweedFS (weed) is not installed")
    services = [
        f"{name}.port{suffix}" for name in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
    ]
    services.append("proxy")
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in services]
        ports = {service: item.getsockname()[1] for service, item in zip(services, sockets, strict=True)}
    proxy, proxy_port = Proxy(directory), ports.pop("proxy")
    proxy.reset_faults()
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = {
        **ports,
        "dir": directory,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.electionTimeout": "200ms",
        "master.heartbeatInterval": "50ms",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "s3.config": directory / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": directory / "s3.sock",
        "filer.localSocket": directory / "filer.sock",
    }
    command = (program, "server", "-s3", *(f"-{key}={value}" for key, value in options.items()))
    with (
        start_process(*command, cwd=directory),
        start_process(sys.executable, s3_proxy.__file__, directory, proxy_port, ports["s3.port"]),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
            patch.delenv(name)
        for name, value in create_environment(proxy_port, directory).items():
            patch.setenv(name, value)
        assert get_gdal_s3_options()["AWS_S3_ENDPOINT"] == f"{LOOPBACK}:{proxy_port}"
        client = Session().create_client(
            "s3", endpoint_url=f"http://{LOOPBACK}:{ports['s3.port']}", config=Config(read_timeout=5)
        )
        wait_until(lambda: _is_listening(ports["s3.port"]) and _is_listening(proxy_port))
        wait_until(lambda: _has_volume_server(ports["master.port"]))
        wait_until(lambda: _try_first_write(client))
        yield proxy, client


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _has_volume_server(master_port):
    """Even then, a new master delays some writes during its first 15 s."""
    with urlopen(f"http://{LOOPBACK}:{master_port}/dir/status") as response:
        return json.load(response)["Topology"]["Max"] > 0


def _try_first_write(client):
    with suppress(BotoCoreError, ClientError):
        client.create_bucket(Bucket=BUCKET)
    with suppress(BotoCoreError, ClientError):
        return client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
    return None
