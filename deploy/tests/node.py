"""Stands in for a kubelet, kube-proxy and cluster DNS, so that one namespace's pods run as local processes.

A pod gets its own command, variables, files and probes. Only places change: each pod and Service has a loopback
address, each volume is a folder, and the image is the binary that was built here.
"""

import base64
import contextlib
import random
import re
import socket
import subprocess
import threading
import time
from collections import Counter

from support import SKEIN, request

# Kubernetes refuses loopback addresses in endpoints, so it is told of these, from a range for documentation.
REPORTED = "192.0.2."


class Node:
    def __init__(self, namespace, processes, cards):
        self.namespace, self.cluster, self.processes = namespace, namespace.cluster, processes
        self.pods, self.services, self.slices, self.listeners = {}, {}, [], []
        self.network, self.stopped = f"127.{random.randrange(2, 255)}", threading.Event()
        self.tolerations = [{"key": "namespace", "value": namespace.name, "effect": "NoSchedule"}]
        room = {"cpu": "64", "memory": "64Gi", "pods": "64", "nvidia.com/gpu": str(cards)}
        metadata = {"name": namespace.name}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        self.cluster.api(
            "/api/v1/nodes", {"metadata": metadata, "spec": {"taints": self.tolerations}, "status": status}
        )
        modes = ["ReadWriteOnce", "ReadWriteMany"]
        volume = {"capacity": {"storage": "10Gi"}, "accessModes": modes, "hostPath": {"path": "/unused"}}
        # Without this, a claim that an earlier test left waiting could take the volume.
        volume["claimRef"] = {"namespace": namespace.name, "name": "skein-states"}
        self.cluster.api("/api/v1/persistentvolumes", {"metadata": metadata, "spec": volume})
        self.watcher = background(self.watch)

    def watch(self):
        while not self.stopped.wait(0.2):
            self.slices = self.namespace.get("endpointslices", "discovery.k8s.io/v1")
            for pod in self.namespace.get("pods"):
                name = pod["metadata"]["name"]
                if name not in self.pods and pod["spec"].get("nodeName"):
                    self.open_services()
                    self.pods[name] = Pod(self, pod, len(self.pods) + 1)
                if name in self.pods and "deletionTimestamp" in pod["metadata"]:
                    self.pods[name].deleted.set()

    def stop(self):
        self.stopped.set()
        self.watcher.join()
        for pod in self.pods.values():
            pod.thread.join()
        for listener in self.listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def running(self, component):
        return [pod for name, pod in list(self.pods.items()) if component in name and pod.thread.is_alive()]

    def open_services(self):
        for service in self.namespace.get("services"):
            if (name := service["metadata"]["name"]) not in self.services:
                self.services[name] = f"{self.network}.1.{len(self.services) + 1}"
                for port in service["spec"]["ports"]:
                    self.listeners.append(socket.create_server((self.services[name], port["port"])))
                    background(self.proxy, self.listeners[-1], name, port["name"])

    def endpoints(self, service, port_name):
        return [
            (endpoint["addresses"][0].replace(REPORTED, f"{self.network}.0."), port["port"])
            for found in self.slices
            if found["metadata"]["labels"]["kubernetes.io/service-name"] == service
            for port in found["ports"] or []
            for endpoint in found["endpoints"] or []
            if port["name"] == port_name and endpoint["conditions"]["ready"]
        ]

    def proxy(self, listener, service, port_name):
        def pump(source, sink):
            with contextlib.suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := source.recv(1 << 16):
                    sink.sendall(data)
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        def join(caller):
            with (
                caller,
                contextlib.suppress(OSError, IndexError),
                socket.create_connection(random.choice(self.endpoints(service, port_name))) as server,
            ):
                background(pump, caller, server)
                pump(server, caller)

        with contextlib.suppress(OSError):
            while True:
                background(join, listener.accept()[0])


class Pod:
    def __init__(self, node, pod, number):
        self.node, self.spec, self.name, self.number = node, pod["spec"], pod["metadata"]["name"], number
        [self.container] = self.spec["containers"]
        self.address, self.deleted = f"{node.network}.0.{number}", threading.Event()
        # How each of its processes ended, and how many probes of each kind have failed in a row.
        self.exits, self.failures, self.is_ready = [], Counter(), None
        self.mount_all()
        self.thread = background(self.live)

    def mount_all(self):
        """A kubelet does this again about once a minute, for all mounts but those with a subPath."""
        assert not any("subPath" in mount for mount in self.container["volumeMounts"])
        self.mounts = {mount["mountPath"]: self.mount(mount["name"]) for mount in self.container["volumeMounts"]}

    def mount(self, name):
        [volume] = [volume for volume in self.spec["volumes"] if volume["name"] == name]
        folder = self.node.processes.folder / volume.get("persistentVolumeClaim", {}).get(
            "claimName", f"{self.name}/{name}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            data = self.node.namespace.get(f"secrets/{secret['secretName']}")["data"]
            for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / "next").write_bytes(base64.b64decode(data[item["key"]]))
                (folder / "next").replace(folder / item["path"])
        return folder

    def localise(self, text, variables):
        text = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text).replace("0.0.0.0", self.address)
        text = re.sub(
            rf"([\w-]+)\.{self.node.namespace.name}\.svc:", lambda match: self.node.services[match[1]] + ":", text
        )
        if path := re.search(r"(?:^|[=@])(/.*)", text):
            # The root is read-only and holds no file of the chart's, so every path must lie in a volume.
            [mount] = [mount for mount in self.mounts if path[1].startswith(mount)]
            text = text.replace(mount, str(self.mounts[mount]), 1)
        return text

    def variables(self):
        # Kubernetes adds these unless a pod opts out. The chart does, but Skein must not depend on that.
        variables = {}
        for service, address in self.node.services.items():
            prefix = service.upper().replace("-", "_")
            variables |= {f"{prefix}_PORT": f"tcp://{address}:7450", f"{prefix}_SERVICE_HOST": address}
        fields = {"metadata.name": self.name, "status.podIP": self.address}
        for variable in self.container["env"]:
            if "valueFrom" in variable:
                variables[variable["name"]] = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            else:
                variables[variable["name"]] = self.localise(variable["value"], variables)
        return variables

    def live(self):
        assert self.container["command"] == ["skein"]
        while not self.deleted.is_set() and not self.node.stopped.is_set():
            variables = self.variables()
            arguments = [self.localise(argument, variables) for argument in self.container["args"]]
            self.process = self.node.processes.start(SKEIN, *arguments, env=variables)
            self.watch()
            if self.node.stopped.is_set():
                return
            self.process.terminate()
            try:
                self.exits.append(self.process.wait(self.spec["terminationGracePeriodSeconds"]))
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.exits.append(self.process.wait())
            self.deleted.wait(1)
        self.node.cluster.call(self.node.namespace.path(f"pods/{self.name}?gracePeriodSeconds=0"), method="DELETE")

    def watch(self):
        """Probes the process until it ends, is deleted, or counts as dead."""
        due, kinds = Counter(), ["startupProbe"]
        self.failures.clear()
        self.report(False)
        while not self.deleted.wait(0.1) and not self.node.stopped.is_set() and self.process.poll() is None:
            for kind in [kind for kind in kinds if due[kind] <= time.monotonic()]:
                probe = self.container[kind]
                due[kind] = time.monotonic() + probe["periodSeconds"]
                self.failures[kind] = 0 if self.passes(probe) else self.failures[kind] + 1
                has_passed, has_failed = self.failures[kind] == 0, self.failures[kind] >= probe["failureThreshold"]
                if kind == "readinessProbe":
                    self.report(has_passed or self.is_ready and not has_failed)
                elif has_failed:
                    return
                elif has_passed:
                    kinds = ["livenessProbe", "readinessProbe"]

    def passes(self, probe):
        get = probe["httpGet"]
        [port] = [port["containerPort"] for port in self.container["ports"] if port["name"] == get["port"]]
        url = f"{get['scheme'].lower()}://{self.address}:{port}{get['path']}"
        with contextlib.suppress(OSError), request(url, timeout=probe["timeoutSeconds"]) as response:
            return response.status == 200

    def report(self, is_ready):
        if is_ready != self.is_ready:
            self.is_ready, address = is_ready, f"{REPORTED}{self.number}"
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            condition = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
            status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": [condition]}
            self.node.cluster.api(self.node.namespace.path(f"pods/{self.name}/status"), {"status": status}, "PATCH")


def background(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
