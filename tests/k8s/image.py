"""Build images with podman, as archives that containerd imports."""

import os
import ssl
import tarfile

from support import ROOT

from k8s.tools import TOOLS, call

IMAGE, PAUSE_IMAGE = "mapmill:test", "pause:test"
_INDEX_SETTINGS = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")


def _podman(folder, *arguments):
    # In a mount namespace, so that its store leaves no mount behind.
    command = ["unshare", "--mount", "podman", f"--root={folder}/store", f"--runroot={folder}/run"]
    command += ["--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=runc"]
    return call(*command, *arguments)


def _pause(folder):
    with tarfile.open(folder / "busybox.tar", "w", dereference=True) as archive:
        archive.add("/bin/busybox", "sleep")
    entry = '--change=ENTRYPOINT ["/sleep", "1000000"]'
    _podman(folder, "import", entry, folder / "busybox.tar", PAUSE_IMAGE)


def _mapmill(folder, context):
    """The build reaches this machine's package index, and trusts its authorities."""
    trusted = ssl.get_default_verify_paths().cafile
    settings = {name: os.environ[name] for name in _INDEX_SETTINGS if name in os.environ}
    settings |= dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], "/etc/ssl/certs/ca-certificates.crt")
    changes = [f"--change=ENV {name}={value}" for name, value in settings.items()]
    _podman(folder, "import", *changes, TOOLS / "base.tar", "base:test")
    _podman(
        folder,
        *("build", "--pull-never", "--isolation=chroot", "--network=host", "--layers=false"),
        *("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"),
        f"--volume={os.path.realpath(trusted)}:{settings['PIP_CERT']}:ro",
        *("--build-arg=BASE=base:test", f"--tag={IMAGE}", context),
    )


def build(folder, context=ROOT):
    """Return an archive of both images. podman puts `localhost/` before their names."""
    _pause(folder)
    _mapmill(folder, context)
    archive = folder / "images.tar"
    _podman(folder, "save", "--multi-image-archive", "--output", archive, IMAGE, PAUSE_IMAGE)
    return archive
