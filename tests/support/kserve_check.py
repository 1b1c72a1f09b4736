"""Run in the environment of locks/kserve.txt: holds each manifest to the models of KServe's SDK.

The SDK's own reader drops unknown fields and converts wrong types, so this walks its models instead.
"""

import re
import sys
from pathlib import Path

import kserve.models
import kubernetes.client
import yaml

SCALARS = {"str": (str,), "int": (int,), "bool": (bool,), "object": (str, int)}


def problems(value, kind, path):
    if kind in SCALARS:
        return [] if type(value) in SCALARS[kind] else [f"{path} is no {kind}"]
    if listed := re.fullmatch(r"list\[(.+)]", kind, re.IGNORECASE):
        if not isinstance(value, list):
            return [f"{path} is no list"]
        return [problem for item in value for problem in problems(item, listed[1], f"{path}[]")]
    if not isinstance(value, dict):
        return [f"{path} is no mapping"]
    if mapped := re.fullmatch(r"dict[(\[]str, (.+)[)\]]", kind, re.IGNORECASE):
        return [problem for key, item in value.items() for problem in problems(item, mapped[1], f"{path}.{key}")]
    model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind)
    names = {wire: name for name, wire in model.attribute_map.items()}
    found = [f"{path}.{key} is unknown" for key in value.keys() - names.keys()]
    for key in value.keys() & names.keys():
        found += problems(value[key], model.openapi_types[names[key]], f"{path}.{key}")
    if not found:
        try:
            model(**{names[key]: item for key, item in value.items()})
        except ValueError as error:  # A required field is missing.
            found.append(f"{path}: {error}")
    return found


def main(path):
    manifest = yaml.safe_load(Path(path).read_text())
    group, version = manifest["apiVersion"].split("/")
    assert group == kserve.constants.KSERVE_GROUP
    return "\n".join(problems(manifest, version.capitalize() + manifest["kind"], manifest["kind"])) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
