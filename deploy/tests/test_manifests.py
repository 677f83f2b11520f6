"""What the chart renders, and what the examples mount. Needs `helm` on the PATH."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).parents[1]
WORKLOADS = {"server": "Deployment", "worker": "Deployment", "agent": "DaemonSet"}


def helm_template(values, *flags):
    command = "helm", "template", "trial", DEPLOY / "helm", "--namespace=ml", "--values=-", *flags
    return subprocess.run(command, input=values, capture_output=True, text=True, check=False)


def render(values="", *flags):
    """The objects, by kind and name."""
    ran = helm_template(values, *flags)
    assert ran.returncode == 0, ran.stderr
    objects = filter(None, yaml.safe_load_all(ran.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod(objects, component):
    return objects[WORKLOADS[component], f"trial-{component}"]["spec"]["template"]


def container(objects, component):
    return pod(objects, component)["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("values", "flags", "tag"),
    [
        ("", [], yaml.safe_load((DEPLOY / "helm/Chart.yaml").read_text())["appVersion"]),
        ("images: {tag: 20260131}", [], "20260131"),
        ("images: {tag: '1.10'}", [], "1.10"),
        ("", ["--set=images.tag=20260131"], "20260131"),
        ("", ["--set=images.tag=1.10"], "1.10"),
    ],
)
def test_a_tag_keeps_its_digits(values, flags, tag):
    objects = render(values, *flags)
    assert {container(objects, each)["image"].split(":")[1] for each in WORKLOADS} == {tag}


@pytest.mark.parametrize("tag", ["1.10", "1234e56", "20260131235959123"])
def test_a_tag_that_may_have_lost_digits_is_refused(tag):
    assert "put images.tag in quotes" in helm_template(f"images: {{tag: {tag}}}").stderr


@pytest.mark.parametrize("component", WORKLOADS)
def test_values_add_to_one_components_pods(component):
    variable = {"name": "COLLSYNTH_LOG", "value": "debug"}
    volume = {"name": "network", "configMap": {"name": "slurm-topology"}}
    mount = {"name": "network", "mountPath": "/network"}
    more = {"env": [variable], "volumes": [volume], "volumeMounts": [mount]}
    expected = render()
    pod(expected, component)["metadata"]["annotations"] = {"team": "ml"}
    pod(expected, component)["spec"]["volumes"].append(volume)
    container(expected, component)["env"].append(variable)
    container(expected, component)["volumeMounts"].append(mount)
    assert render(yaml.dump({component: more | {"podAnnotations": {"team": "ml"}}})) == expected


def test_the_service_takes_annotations():
    service = render("server: {serviceAnnotations: {team: ml}}")["Service", "trial"]
    assert service["metadata"]["annotations"] == {"team": "ml"}


def test_a_worker_requests_the_memory_of_all_its_solvers():
    worker = container(render(), "worker")
    flags = dict(re.findall(r"--([\w-]+)=(\S+)", " ".join(worker["args"])))
    solvers = 2 * int(flags["quick-slots"]) + int(flags["deep-slots"])
    requested = int(worker["resources"]["requests"]["memory"].removesuffix("Gi"))
    assert requested > solvers * int(flags["solver-memory"].removesuffix("G"))


def test_an_autoscaler_owns_the_number_of_workers():
    objects = render("worker: {maxReplicas: 8}")
    assert objects["HorizontalPodAutoscaler", "trial-worker"]["spec"]["maxReplicas"] == 8
    assert "replicas" not in objects["Deployment", "trial-worker"]["spec"]


def test_the_agent_sees_the_nodes_processes_unless_told():
    assert pod(render(), "agent")["spec"]["hostPID"] is True
    assert pod(render("agent: {hostPID: false}"), "agent")["spec"]["hostPID"] is False


@pytest.mark.parametrize("component", ["server", "worker"])
def test_a_drain_takes_one_pod_at_a_time(component):
    objects, name = render(), ("PodDisruptionBudget", f"trial-{component}")
    budget = objects[name]["spec"]
    assert budget["maxUnavailable"] == 1
    assert budget["selector"]["matchLabels"] == pod(objects, component)["metadata"]["labels"]
    assert name not in render("disruptionBudgets: false")


def test_a_server_waits_before_it_stops():
    assert container(render(), "server")["lifecycle"]["preStop"]["exec"]["command"][0] == "sleep"


def test_prometheus_calls_the_service_as_an_agent_does():
    assert ("ServiceMonitor", "trial") not in render()
    objects = render("""
        serviceMonitor: {enabled: true, labels: {release: prometheus}}
        secrets: {tokens: our-tokens, tls: our-tls}
    """)
    monitor, service = objects["ServiceMonitor", "trial"], objects["Service", "trial"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    [endpoint] = monitor["spec"]["endpoints"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    assert endpoint["authorization"]["credentials"] == {"name": "our-tokens", "key": "agent-token"}
    assert endpoint["tlsConfig"]["ca"]["secret"] == {"name": "our-tls", "key": "ca.crt"}
    url = f"{endpoint['scheme']}://{endpoint['tlsConfig']['serverName']}:7470"
    assert f"--server={url}" in container(objects, "agent")["args"]


@pytest.mark.parametrize("example", ["job.yaml", "jobset.yaml"])
def test_an_example_has_shared_memory_and_the_agents_folder(example):
    *_, job = yaml.safe_load_all((DEPLOY / "kubernetes" / example).read_text())
    if job["kind"] == "JobSet":
        job = job["spec"]["replicatedJobs"][0]["template"]
    spec = job["spec"]["template"]["spec"]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    [train] = spec["containers"]
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in train["volumeMounts"]}
    [stage] = [each for each in pod(render(), "agent")["spec"]["volumes"] if "hostPath" in each]
    assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
    assert mounted["/run/collsynth"]["hostPath"] == stage["hostPath"]
    assert "COLLSYNTH_JOB_ID" in [variable["name"] for variable in train["env"]]
