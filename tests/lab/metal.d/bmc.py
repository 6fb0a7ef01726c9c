"""What the fake back end of sushy-tools lacks: firmware that can be updated, health and processors.

An update's file is called bios-VERSION.bin, and takes effect when the power next changes.
"""

import json
import re

import flask
from sushy_tools.emulator.main import app

FIRST_BIOS = "2.9"
PROCESSOR = {
    "Id": "1", "Name": "Processor", "ProcessorType": "CPU", "ProcessorArchitecture": "x86",
    "InstructionSet": "x86-64", "Model": "Lab", "MaxSpeedMHz": 2000, "TotalCores": 2, "TotalThreads": 4,
}
HEALTH = {"health-warning": "Warning", "health-critical": "Critical"}


def extend(fault_of):
    """`fault_of` gives the fault of the machine with a UUID."""
    installed, staged = {}, {}

    @app.before_request
    def answer():
        path = flask.request.path.rstrip("/")
        if path.endswith("/Processors"):
            return {"Name": "Processors", "Members": [{"@odata.id": f"{path}/1"}]}
        if path.endswith("Storage"):
            return {"Name": "Storage", "Members": []}
        if path.endswith("/Processors/1"):
            return PROCESSOR
        if path.endswith("UpdateService.SimpleUpdate"):
            update = flask.request.get_json()
            for uuid in (target.rpartition("/")[2] for target in update["Targets"]):
                if fault_of(uuid) != "firmware-ignored":
                    staged[uuid] = re.search(r"bios-(.*)\.bin", update["ImageURI"])[1]
            return "", 202, {"Location": "/redfish/v1/TaskService/Tasks/42"}
        if path.endswith("ComputerSystem.Reset") and (uuid := path.split("/")[4]) in staged:
            installed[uuid] = staged.pop(uuid)
        return None

    @app.after_request
    def describe(response):
        found = re.fullmatch(r"/redfish/v1/Systems/([0-9a-f-]{36})/?", flask.request.path)
        if found and flask.request.method == "GET" and response.status_code == 200:
            uuid, system = found[1], json.loads(response.data)
            system["BiosVersion"] = installed.get(uuid, FIRST_BIOS)
            system["SerialNumber"] = f"chassis-{system['Name']}"
            system["Status"]["Health"] = HEALTH.get(fault_of(uuid), "OK")
            system["Processors"] = {"@odata.id": f"{found[0].rstrip('/')}/Processors"}
            system["MemorySummary"]["TotalSystemMemoryGiB"] = 8
            response.data = json.dumps(system)
        return response
