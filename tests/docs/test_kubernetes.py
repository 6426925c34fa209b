"""The manifests under examples/kubernetes, against Kubernetes' and KEDA's schemas and against the fleet's own names."""

import re

import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from rig import ROOT
from speechfleet.cli.main import app
from speechfleet.host.settings_loader import load_settings

FILES = sorted((ROOT / "examples/kubernetes").glob("*.yaml"))
OBJECTS = [each for path in FILES for each in yaml.safe_load_all(path.read_text())]


def of_kind(kind):
    return [each for each in OBJECTS if each["kind"] == kind]


SCALING = of_kind("ScaledObject")[0]["spec"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("manifest", OBJECTS, ids=lambda each: f"{each['kind']}-{each['metadata']['name']}")
def test_manifest_fits_its_schema_and_a_misspelt_one_would_not(manifest):
    from cloudcoil.models.keda.v1alpha1 import ScaledObject
    from kubernetes_validate import utils

    def validate(manifest):
        if manifest["kind"] == "ScaledObject":
            ScaledObject.model_validate(manifest, extra="forbid")
        else:
            utils.validate(manifest, utils.latest_version(), strict=True)

    validate(manifest)
    with pytest.raises(Exception, match="replicsa"):
        validate(
            manifest | {"spec": manifest.get("spec", {}) | {"replicsa": 1}}
            if "spec" in manifest
            else manifest | {"replicsa": 1}
        )


def test_commands_and_settings_are_the_fleets_own(monkeypatch):
    for name, value in (
        of_kind("ConfigMap")[0]["data"] | {"SPEECHFLEET_GATEWAY__KEYS__PROMETHEUS__KEY": "k"}
    ).items():
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert (settings.log_format, settings.gateway.keys["prometheus"].admin) == ("json", True)
    options = {}
    for each in of_kind("Deployment"):
        pod = each["spec"]["template"]["spec"]
        _, name, *args = pod["containers"][0]["command"]
        options[name] = typer.main.get_command(app).commands[name].make_context(name, args).params
        assert pod["enableServiceLinks"] is False
    assert options.keys() == {"worker", "beat", "gateway"}
    # The gateway accepts a job for any unit, and one that no worker serves would wait for ever.
    assert not options["worker"]["units"]


def test_worker_has_a_limit_of_whole_cores_and_room_in_shared_memory():
    (pod,) = (
        each["spec"]["template"]["spec"]
        for each in of_kind("Deployment")
        if each["metadata"]["name"] == SCALING["scaleTargetRef"]["name"]
    )
    (worker,) = pod["containers"]
    assert int(worker["resources"]["limits"]["cpu"]) == int(worker["resources"]["requests"]["cpu"])
    mounted = {each["mountPath"]: each["name"] for each in worker["volumeMounts"]}
    volumes = {each["name"]: each for each in pod["volumes"]}
    assert volumes[mounted["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


def test_lost_metric_starts_a_worker():
    assert {trigger["metadata"]["ignoreNullValues"] for trigger in SCALING["triggers"]} == {"false"}
    assert SCALING["fallback"]["replicas"] > 0


def test_with_no_worker_every_trigger_reads_zero_and_then_sees_a_job_of_any_unit(site):
    site.gateway()
    # A query with a filter on units would not match.
    names = [
        re.search(r"\((speechfleet_\w+)\)", each["metadata"]["query"])[1] for each in SCALING["triggers"]
    ]

    def largest_values():
        families = text_string_to_metric_families(site.http.get("/metrics").text)
        samples = {family.name: family.samples for family in families}
        return [max(sample.value for sample in samples[name]) for name in names]

    # Prometheus reads only the gateways that are ready.
    assert site.http.get("/readyz").status_code == 200
    assert largest_values() == [0, 0]
    site.fleet.generate("Hello")
    assert largest_values() == [1, 1]
