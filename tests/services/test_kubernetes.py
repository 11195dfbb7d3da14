"""The files in cluster/kubernetes, against their published schemas. No cluster runs them."""

import os
import subprocess
from importlib import metadata
from importlib.util import find_spec

import pytest
import yaml
from shell_tools import REPOSITORY
from skipping import require

KUBERNETES_VERSION = "1.33"
FILES = sorted((REPOSITORY / "cluster" / "kubernetes").glob("*.yaml"))


def resources():
    return {one["kind"]: one for file in FILES for one in yaml.safe_load_all(file.read_text())}


def nested(node):
    """Every mapping within a YAML document."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from nested(child)


def close(schema):
    """Make misspelt fields fail, and read Kubernetes' own type for ports and quantities."""
    if "properties" in schema:
        schema["additionalProperties"] = False
    if schema.get("format") == "int-or-string" or schema.get("x-kubernetes-int-or-string"):
        schema["type"] = ["integer", "string"]
    for child in (*schema.get("properties", {}).values(), schema.get("items")):
        if child:
            close(child)
    return schema


@pytest.fixture(scope="module")
def validate():
    needed = ("dask_kubernetes", "kubernetes_validate")
    require(all(map(find_spec, needed)), "needs the test-batch extra")
    import jsonschema
    import kubernetes_validate

    crd = next(f for f in metadata.files("dask-kubernetes") if f.match("crds/daskjob.yaml"))
    (version,) = yaml.load(crd.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    dask_job = close(version["schema"]["openAPIV3Schema"]["properties"]["spec"])

    def check(resource):
        if resource["kind"] == "DaskJob":
            assert resource["apiVersion"] == f"kubernetes.dask.org/{version['name']}"
            jsonschema.Draft4Validator(dask_job).validate(resource["spec"])
        else:
            kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)

    return check


@pytest.mark.parametrize("kind", resources())
def test_each_resource_fits_its_schema_and_would_not_with_a_misspelt_field(validate, kind):
    resource = resources()[kind]
    validate(resource)
    deepest = next(node for node in nested(resource) if {"runAsUser", "from"} & set(node))
    deepest["misspelt"] = 1
    with pytest.raises(Exception, match="misspelt"):
        validate(resource)


def test_every_container_has_limits_and_no_root():
    pods = [node for node in nested(resources()) if "containers" in node]
    assert len(pods) == 4
    for pod in pods:
        assert pod["securityContext"]["runAsNonRoot"] is True
        for container in pod["containers"]:
            assert set(container["resources"]["limits"]) == {"cpu", "memory"}
            assert container["securityContext"]["allowPrivilegeEscalation"] is False


@pytest.mark.parametrize("statuses", [[0], [2], [1, 75, 0], [1, 2], [1] * 6])
def test_the_dask_job_ends_at_bad_input_and_retries_the_rest_a_few_times(tmp_path, statuses):
    pod = resources()["DaskJob"]["spec"]["job"]["spec"]
    assert pod["restartPolicy"] == "Never"
    scripts = {
        "dkm": "s=$(head -n 1 left); tail -n +2 left >rest; mv rest left; exit $s",
        "sleep": "",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "left").write_text("\n".join(map(str, [*statuses, 99])))
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(pod["containers"][0]["args"], cwd=tmp_path, env=environment)
    assert done.returncode == statuses[-1] and (tmp_path / "left").read_text() == "99"
