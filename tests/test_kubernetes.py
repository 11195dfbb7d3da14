"""The files in cluster/kubernetes, against their published schemas. Nothing here runs them."""

from importlib import metadata
from importlib.util import find_spec

import pytest
import yaml
from conftest import require
from shell_tools import REPOSITORY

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
