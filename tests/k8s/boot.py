"""The node's first process, in its own namespaces: python -m k8s.boot, in the node's folder.

All that it starts and mounts ends with it.
"""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

from k8s.image import PAUSE_IMAGE
from k8s.kernel import CGROUPS, CONTROLLERS
from k8s.tools import EMULATED, call, program

# The API server listens where pods expect its Service, so no proxy is needed.
API_ADDRESS, NODE_ADDRESS = "10.96.0.1", "10.97.0.1"
_ETCD, _ETCD_PEER = "http://127.0.0.1:2379", "http://127.0.0.1:2380"
_KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
_CONTROL_LOOPS = (
    "deployment,garbagecollector,job,nodelifecycle,podgc,replicaset,resourcequota,"
    "root-ca-cert-publisher,serviceaccount,ttl-after-finished"
)


def _cover(path, text):
    stand_in = Path("/run", path.replace("/", "-"))
    stand_in.write_text(text)
    call("mount", "--bind", stand_in, path)


def _isolate():
    socket.sethostname("node")
    call("mount", "--make-rshared", "/")
    for folder in ("/run", "/var/lib", "/var/log", CGROUPS):
        call("mount", "-t", "tmpfs", "none", folder)
    for name, options in {**{c: c for c in CONTROLLERS}, "systemd": "none,name=systemd"}.items():
        (CGROUPS / name).mkdir()
        subprocess.run(
            ["mount", "-t", "cgroup", "-o", options, "none", CGROUPS / name], check=name == options
        )
    # The kubelet would set these for the whole machine. It finds copies that are set already.
    for folder in ("/proc/sys/kernel", "/proc/sys/vm"):
        call("mount", "--bind", "--read-only", folder, folder)
    for name, value in _KUBELET_SYSCTLS.items():
        _cover(f"/proc/sys/{name}", f"{value}\n")
    if EMULATED:
        core = "processor\t: {0}\ncore id\t\t: {0}\nphysical id\t: 0\ncpu MHz\t\t: 1000.0\n"
        core += "CPU architecture: 8\n\n"
        _cover("/proc/cpuinfo", "".join(map(core.format, range(os.cpu_count()))))


def _configure(here):
    Path("cni").mkdir()
    network = {"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}
    Path("cni/none.conflist").write_text(json.dumps(network))
    Path("containerd.toml").write_text(f"""
        version = 2
        root = "{here}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{here}/cni" }}
        disable_apparmor = true
        disable_hugetlb_controller = true
        restrict_oom_score_adj = true
        sandbox_image = "localhost/{PAUSE_IMAGE}"
    """)
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "authentication": {"webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "evictionHard": {"memory.available": "1Mi"},
        "failSwapOn": False,
        "featureGates": {"KubeletInUserNamespace": True},
        "healthzPort": 0,
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "podLogsDir": f"{here}/pods",
        "resolvConf": "",
        "tlsCertFile": f"{here}/cert.pem",
        "tlsPrivateKeyFile": f"{here}/key.pem",
        "volumePluginDir": f"{here}/plugins",
    }
    Path("kubelet.json").write_text(json.dumps(kubelet))


def _serve(name, settings, native=False):
    """Start a program again whenever it ends, as a node's init would."""
    flags = [f"--{flag}={value}" for flag, value in settings.items()]
    command = [name] if native else program(name)
    with open(f"{name}.log", "w") as log:
        loop = ["sh", "-c", 'while :; do "$@"; sleep 1; done', "sh"]
        subprocess.Popen([*loop, *command, *flags], stdout=log, stderr=log)


def _await(path):
    while not os.path.exists(path):
        time.sleep(0.1)


def main(here):
    _isolate()
    _configure(here)
    os.environ["ETCD_UNSUPPORTED_ARCH"] = "arm64"
    etcd = {"data-dir": "/run/etcd", "initial-cluster": f"default={_ETCD_PEER}"}
    etcd |= dict.fromkeys(["listen-client-urls", "advertise-client-urls"], _ETCD)
    etcd |= dict.fromkeys(["listen-peer-urls", "initial-advertise-peer-urls"], _ETCD_PEER)
    _serve("etcd", etcd, native=True)
    _serve("containerd", {"config": "containerd.toml"}, native=True)
    api = {
        "advertise-address": API_ADDRESS,
        "authorization-mode": "RBAC",
        "bind-address": API_ADDRESS,
        "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
        "enable-priority-and-fairness": "false",
        "endpoint-reconciler-type": "none",
        "etcd-servers": _ETCD,
        "secure-port": 443,
        "service-account-issuer": f"https://{API_ADDRESS}",
        "service-account-key-file": "key.pem",
        "service-account-signing-key-file": "key.pem",
        "service-cluster-ip-range": "10.96.0.0/24",
        "tls-cert-file": "cert.pem",
        "tls-private-key-file": "key.pem",
        "token-auth-file": "tokens.csv",
        "watch-cache": "false",
    }
    _serve("kube-apiserver", api)
    _await("/run/containerd/containerd.sock")
    call("ctr", "--namespace=k8s.io", "images", "import", "images.tar")
    _await("api-ready")
    alone = {"kubeconfig": "kubeconfig", "leader-elect": "false", "secure-port": 0}
    _serve("kube-scheduler", alone)
    loops = {"controllers": _CONTROL_LOOPS, "flex-volume-plugin-dir": f"{here}/plugins"}
    _serve("kube-controller-manager", alone | loops | {"root-ca-file": "cert.pem"})
    kubelet = {"config": "kubelet.json", "kubeconfig": "kubeconfig", "node-ip": NODE_ADDRESS}
    _serve("kubelet", kubelet | {"root-dir": f"{here}/kubelet"})
    while True:
        os.wait()


if __name__ == "__main__":
    main(os.getcwd())
