"""A real S3 server on loopback."""

import io
import itertools
import logging
import threading
import uuid
from dataclasses import dataclass, field

import pytest

ACCESS_KEY, SECRET_KEY = "AKIADKMTESTKEY000000", "dkm/test/secret/0123456789abcdefghijklmn"
_ERROR = "<Error><Code>{}</Code><Message>{}</Message></Error>"
_DENIED = "403 Forbidden", "AccessDenied", "Access Denied"


@dataclass
class Bucket:
    url: str  # s3://name
    environment: dict  # already set in this process, and so in those that it starts
    fail_every: int = 0  # answer every nth request with "503 Slow Down"
    deny: bool = False
    failures: int = 0
    may_list: bool = True
    # Called with each request. May return a status, code and message to answer with.
    intercept: object = None
    requests: list = field(default_factory=list)  # the method and path of each

    def upload(self, path, name):
        import fsspec

        fsspec.filesystem("s3").put(str(path), f"{self.url}/{name}", recursive=True)
        return f"{self.url}/{name}"


def _unreliable(application, bucket):
    from werkzeug.test import run_wsgi_app

    counter = itertools.count(1)

    def failure(environ):
        if bucket.deny:
            return _DENIED
        if bucket.fail_every and next(counter) % bucket.fail_every == 0:
            return "503 Slow Down", "SlowDown", "Slow down"
        if not bucket.may_list and "/" not in environ["PATH_INFO"].strip("/"):
            return _DENIED
        return bucket.intercept and bucket.intercept(environ, application)

    def serve(environ, respond):
        bucket.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        if not environ.get("wsgi.input_terminated"):  # read it, even to refuse it
            length = int(environ.get("CONTENT_LENGTH") or 0)
            environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(length))
        if not (answer := failure(environ)):
            body, status, headers = run_wsgi_app(application, environ, buffered=True)
            if bucket.may_list or not status.startswith("404"):
                respond(status, list(headers))
                return body
            answer = _DENIED
        bucket.failures += 1
        respond(answer[0], [])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [_ERROR.format(*answer[1:]).encode()]

    return serve


@pytest.fixture
def s3(monkeypatch, tmp_path):
    import s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    bucket = Bucket(f"s3://dkm-{uuid.uuid4().hex[:8]}", {})
    application = _unreliable(DomainDispatcherApplication(create_backend_app), bucket)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    bucket.environment = {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "no-aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no-aws-credentials"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    s3fs.S3FileSystem.clear_instance_cache()  # an instance keeps its endpoint
    s3fs.S3FileSystem().call_s3("create_bucket", Bucket=bucket.url.removeprefix("s3://"))
    yield bucket
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()
    server.server_close()
