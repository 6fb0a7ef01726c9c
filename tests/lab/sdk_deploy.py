"""Deploys nodes with openstacksdk's defaults: sdk_deploy.py ENDPOINT THREADS NODE..."""

import sys
from concurrent.futures import ThreadPoolExecutor

import openstack

endpoint, threads, *nodes = sys.argv[1:]
baremetal = openstack.connect(
    auth_type="none", baremetal_endpoint_override=endpoint, load_envvars=False, load_yaml_config=False
).baremetal


def deploy(node):
    try:
        return baremetal.set_node_provision_state(node, "active", wait=True, timeout=300).provision_state
    except openstack.exceptions.SDKException as error:
        print(node, error, file=sys.stderr)
        return None


with ThreadPoolExecutor(int(threads)) as pool:
    active = list(pool.map(deploy, nodes)).count("active")
print(f"{active} of {len(nodes)} active")
sys.exit(active != len(nodes))
