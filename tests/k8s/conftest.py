import shutil
import uuid
from contextlib import ExitStack

import pytest
from coordinators import Gated
from identity import Realm, require_realm
from postgres import Postgres
from services import Bucket, require, start_s3

from k8s import image, kernel, tools
from k8s.node import Node, eventually, write_credentials
from k8s.release import Release


@pytest.fixture(scope="package")
def release(tmp_path_factory):
    require(not (lacking := kernel.lacking()), lacking)
    require(tools.installed(), "Kubernetes")
    require_realm()
    folder = tmp_path_factory.mktemp
    builds, home = folder("images"), folder("node")
    with ExitStack() as stack:
        # pytest keeps its folders, and these are large. The logs stay.
        for large in (builds, home / "containerd"):
            stack.callback(shutil.rmtree, large, ignore_errors=True)
        images = image.build(builds)
        stack.enter_context(kernel.private_network())
        database = Postgres(stack).new_database()
        bucket, realm = Bucket(start_s3(folder("ceph"), stack)), Realm(folder("realm"), stack)
        write_credentials(home)
        (marks := folder("marks")).chmod(0o777)
        yield Release(Node(home).boot(images, stack), database, bucket, realm, marks)


@pytest.fixture
def per_task():
    return False


@pytest.fixture
def member(release, per_task):
    """A new user. Once the test's jobs have ended, nothing of theirs may be left."""
    user = release.install(per_task).user(f"user-{uuid.uuid4().hex[:8]}")
    yield user
    print(release.node.pod_logs("mapmill-server"))
    unfinished = [job.id for job in user.client.jobs() if job.ended_s is None]
    for id in unfinished:
        user.client.cancel(id)
    eventually(lambda: not release.leftovers())
    assert unfinished == []
    assert '"level": "error"' not in release.node.pod_logs("mapmill-server")


@pytest.fixture
def gated(release):
    for mark in release.marks.iterdir():
        mark.unlink()
    return Gated(release.marks)
