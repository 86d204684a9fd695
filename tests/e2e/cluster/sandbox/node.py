"""Starts the Kubernetes node and then runs the command. `__main__` runs this module in the sandbox's namespaces."""

import json
import os
import resource
import secrets
import subprocess
import sys
from pathlib import Path

from tests.e2e.cluster.sandbox import cgroups, images
from tests.e2e.cluster.sandbox.tools import DEBIAN_ROOT, retry_until_success, run_checked

# These addresses exist only in the sandbox's network namespace.
NODE_ADDRESS, POD_CIDR, SERVICE_CIDR = "10.200.0.1", "10.200.0.0/24", "10.96.0.0/24"
#: Host-wide sysctls that kubelet requires. Bind-mounted files provide these values, so the host is unchanged.
SYSCTLS = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10, "kernel/panic_on_oops": 1}


class Node:
    def __init__(self, state_directory):
        self.state_directory, self.kubeconfig = state_directory, state_directory / "kubeconfig"

    def write_file(self, name, content):
        file = self.state_directory / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def start_daemon(self, program, **flags):
        with (self.state_directory / f"{program}.log").open("w") as log:
            arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            subprocess.Popen([program, *arguments], stdout=log, stderr=log, cwd=self.state_directory)

    def wait_until_success(self, *command):
        """Retry `command` until it succeeds. On timeout, exit with the end of each daemon's log."""
        if not retry_until_success(*command, timeout_seconds=180):
            sys.exit("".join(f"\n{log.name}:\n{log.read_text()[-1500:]}" for log in self.state_directory.glob("*.log")))

    def isolate_from_host(self):
        for directory in ("/var/lib", "/var/log"):
            (private_directory := self.state_directory / Path(directory).name).mkdir()
            run_checked("mount", "--bind", private_directory, directory)
        run_checked("mount", "-t", "tmpfs", "none", "/run")
        cgroups.mount_sysfs_and_cgroups()
        for group in ("vm", "kernel", "fs"):
            run_checked("mount", "--bind", "-o", "ro", f"/proc/sys/{group}", f"/proc/sys/{group}")
        for name, value in SYSCTLS.items():
            run_checked(
                "mount", "--bind", self.write_file(f"sysctls/{Path(name).name}", f"{value}\n"), f"/proc/sys/{name}"
            )
        # This affects only the sandbox's mounts, because unshare has already detached them from the host's.
        run_checked("mount", "--make-rshared", "/")
        run_checked("hostname", "node")
        link_commands = ["link set lo up", "link add pods address 02:00:00:00:00:01 type bridge", "link set pods up"]
        run_checked(
            "ip",
            "-batch",
            "-",
            input="\n".join(
                [*link_commands, f"addr add {NODE_ADDRESS}/24 dev pods", f"route add {SERVICE_CIDR} dev pods", ""]
            ),
        )

    def start_control_plane(self):
        token, key, certificate = (
            secrets.token_hex(),
            self.state_directory / "accounts.key",
            self.state_directory / "apiserver.crt",
        )
        run_checked("openssl", "genrsa", "-out", key, "2048")
        cluster = {"server": f"https://{NODE_ADDRESS}:6443", "certificate-authority": str(certificate)}
        entries = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "test", "user": "test"}}
        sections = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        self.write_file("kubeconfig", {"apiVersion": "v1", "kind": "Config", "current-context": "test", **sections})
        os.environ.update(KUBECONFIG=str(self.kubeconfig), KUBECACHEDIR=str(self.state_directory / "cache"))
        self.start_daemon("etcd", unsafe_no_fsync="true")
        self.start_daemon(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=NODE_ADDRESS,
            cert_dir=self.state_directory,
            token_auth_file=self.write_file("tokens", f"{token},admin,admin,system:masters\n"),
            authorization_mode="RBAC",
            service_cluster_ip_range=SERVICE_CIDR,
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            kubelet_preferred_address_types="InternalIP",
            # This etcd cannot report watch progress. With WatchList enabled, controllers would see changes 45 s late.
            feature_gates="WatchList=false",
        )
        self.wait_until_success("kubectl", "get", "--raw", "/readyz")
        single_instance_flags = {"kubeconfig": self.kubeconfig, "leader_elect": "false", "secure_port": 0}
        self.start_daemon("kube-scheduler", **single_instance_flags)
        self.start_daemon(
            "kube-controller-manager",
            **single_instance_flags,
            root_ca_file=certificate,
            flex_volume_plugin_dir=self.state_directory / "flex",
        )

    def start_container_runtime(self):
        network = {"type": "bridge", "bridge": "pods", "isGateway": True, "hairpinMode": True}
        ipam_config = {"type": "host-local", "subnet": POD_CIDR, "routes": [{"dst": "0.0.0.0/0"}]}
        self.write_file(
            "cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [network | {"ipam": ipam_config}]}
        )
        # The base OCI spec of every container. As in Kubernetes' default, it has no open file limit and no /run mount.
        container_spec = json.loads(run_checked("ctr", "oci", "spec"))
        del container_spec["process"]["rlimits"]
        mount = {
            "source": str(images.HOST_PACKAGES_DIRECTORY),
            "destination": images.PACKAGES_MOUNT_PATH,
            "type": "bind",
        }
        container_spec["mounts"] = [
            *(entry for entry in container_spec["mounts"] if entry["destination"] != "/run"),
            mount | {"options": ["rbind", "ro"]},
        ]
        settings = f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{images.PAUSE_IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{bin_dir = "{DEBIAN_ROOT}/usr/lib/cni", conf_dir = "{self.state_directory}/cni"}}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{self.write_file("container-spec.json", container_spec)}"
        """
        self.start_daemon("containerd", config=self.write_file("containerd.toml", settings))
        self.wait_until_success("ctr", "version")

    def start_node_daemons(self):
        disabled_thresholds = dict.fromkeys(
            ["memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available"], "0%"
        )
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [NODE_ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "evictionHard": disabled_thresholds,
            "imageGCHighThresholdPercent": 100,
            "enforceNodeAllocatable": [],
            "failCgroupV1": False,
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "volumePluginDir": str(self.state_directory / "flex"),
        }
        self.start_daemon(
            "kubelet",
            config=self.write_file("kubelet.json", settings),
            kubeconfig=self.kubeconfig,
            node_ip=NODE_ADDRESS,
        )
        conntrack_flags = [
            "conntrack_max_per_core",
            "conntrack_tcp_timeout_established",
            "conntrack_tcp_timeout_close_wait",
        ]
        self.start_daemon(
            "kube-proxy",
            kubeconfig=self.kubeconfig,
            cluster_cidr=POD_CIDR,
            oom_score_adj=0,
            **dict.fromkeys(conntrack_flags, 0),
        )
        zone = f"cluster.local {{\nbind {NODE_ADDRESS}\nkubernetes {{\nkubeconfig {self.kubeconfig} test\n}}\n}}\n"
        self.start_daemon("coredns", conf=self.write_file("Corefile", zone))
        self.wait_until_success("kubectl", "wait", "--for=condition=Ready", "node/node", "--timeout=1s")


def main(state_directory, archives, *command):
    assert Path("/proc/1/comm").read_text().strip() == "catatonit", "this module must run only inside the sandbox"
    node = Node(Path(state_directory))
    node.isolate_from_host()
    node.start_control_plane()
    node.start_container_runtime()
    for archive in archives.split(os.pathsep):
        run_checked("ctr", "--namespace=k8s.io", "images", "import", archive)
    node.start_node_daemons()
    variables = {"KUBECONFIG": str(node.kubeconfig), "IMAGE": images.TEST_IMAGE, "STORE_IMAGE": images.STORE_IMAGE}
    environment = os.environ | {f"TRAINYARD_TEST_{name}": value for name, value in variables.items()}
    return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
