"""Kubernetes' own etcd, API server, controllers and scheduler, on loopback."""

import json
import secrets
import ssl
import subprocess

from support import CHART, free_port, request, until

CONTROLLERS = "deployment,replicaset,endpointslice,disruption,serviceaccount,persistentvolume-binder,garbagecollector"


class ControlPlane:
    def __init__(self, processes):
        folder, port = processes.folder, free_port()
        self.url, self.token, self.config = f"https://127.0.0.1:{port}", secrets.token_hex(), folder / "kubeconfig"
        certificate, key, tokens = folder / "tls.crt", folder / "tls.key", folder / "tokens"
        subject = ["-subj", "/CN=kubernetes", "-addext", "subjectAltName=IP:127.0.0.1"]
        make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
        subprocess.run(make + subject, check=True, capture_output=True)
        self.tls = ssl.create_default_context(cafile=certificate)
        tokens.write_text(f"{self.token},admin,admin,system:masters\n")
        config = {
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": str(certificate)}}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.touch(0o600)
        self.config.write_text(json.dumps(config))

        etcd, peer = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        processes.start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        processes.start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            # A range for documentation. Nothing dials it.
            "--service-cluster-ip-range=198.51.100.0/24",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        until("the API server is ready", lambda: self.call("/readyz").status == 200)
        shared = [f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0"]
        processes.start("kube-controller-manager", *shared, f"--controllers={CONTROLLERS}")
        processes.start("kube-scheduler", *shared)

    def call(self, path, body=None, method=None):
        headers = {"content-type": "application/merge-patch+json"} if method == "PATCH" else {}
        return request(self.url + path, body, key=self.token, tls=self.tls, method=method, headers=headers)

    def api(self, path, body=None, method=None):
        with self.call(path, body, method) as response:
            assert response.status < 300, response.read()
            return json.load(response)


class Namespace:
    """One that admits only pods of the `restricted` level, for a release named skein."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test-{secrets.token_hex(3)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ["enforce", "warn"]}
        cluster.api("/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})

    def path(self, resource, group=None):
        return f"/{f'apis/{group}' if group else 'api/v1'}/namespaces/{self.name}/{resource}"

    def get(self, resource, group=None):
        found = self.cluster.api(self.path(resource, group))
        return found.get("items", found)

    def helm(self, verb, values=None, *options):
        command = ["helm", verb, "skein", CHART, f"--kubeconfig={self.cluster.config}", f"--namespace={self.name}"]
        done = subprocess.run(
            [*command, *options, "--values=-"],
            input=json.dumps(values or {}),
            text=True,
            capture_output=True,
            check=False,
        )
        assert done.returncode == 0 and "PodSecurity" not in done.stderr, done.stderr
