"""Fakes of the two benchmarks' servers, with the routes, checks and quirks of their source.

They follow android_world d9c569f and MobileWorld 6a4dec2. Our simulated phone is the emulator.
"""

import base64
import io
import json
from typing import Any
from xml.etree import ElementTree

import numpy as np
from fastapi import FastAPI, HTTPException, Response
from pydantic import BaseModel

from atmem_datascope.environment import open_environment
from atmem_sdk.agent import Action

TASK = "SmsDavidTodoToTasks"
DOWNSCALE_FACTOR = 10
"""The fake AndroidWorld has a small screen, since it sends each pixel as JSON."""


class Emulator:
    def __init__(self):
        self.phone, self.is_healthy, self.can_dump_xml = None, True, True
        self.calls, self.actions = [], []

    def create_app(self):
        app = FastAPI()

        @app.middleware("http")
        async def record_request(request, call_next):
            self.calls.append(f"{request.method} {request.url.path}")
            return await call_next(request)

        return app

    def get_running_phone(self):
        if not (self.is_healthy and self.phone):
            raise RuntimeError("adb failed, or initialize_task() was not called")
        return self.phone


def create_android_world_app(emulator):
    app, suite = emulator.create_app(), {"seed": 42, "combinations": 2, "is_initialized": False}

    def check_task_exists(task_type, task_idx):
        {TASK: range(suite["combinations"])}[task_type][task_idx]

    @app.post("/reset")
    def reset_device(go_home: bool):
        if not emulator.is_healthy:
            raise RuntimeError("adb failed")
        return {"status": "success"}

    @app.get("/screenshot")
    def get_screenshot(wait_to_stabilize: bool):
        image = (
            emulator.get_running_phone()
            .observe(screenshot=True)
            .screenshot.reduce(DOWNSCALE_FACTOR)
        )
        return Response(json.dumps({"pixels": np.asarray(image).tolist()}))

    @app.post("/execute_action")
    def execute_action(action_dict: dict[str, Any]):
        emulator.actions.append(action_dict)
        point = {axis: action_dict[axis] * DOWNSCALE_FACTOR for axis in "xy" if axis in action_dict}
        error_message = emulator.get_running_phone().act(Action(**action_dict | point))
        if error_message and action_dict["action_type"] == "open_app":
            raise RuntimeError("monkey aborted")
        return {"status": "success"}

    @app.get("/suite/task_list")
    def list_tasks(max_index: int):
        return {"task_list": [TASK] if max_index < 0 else [TASK][:max_index]}

    @app.get("/suite/reinitialize")
    def reinitialize_suite(n_task_combinations: int = 2, seed: int = 42):
        suite.update(seed=seed, combinations=n_task_combinations, is_initialized=False)
        return {"status": "success"}

    @app.post("/task/initialize")
    def initialize_task(task_type: str, task_idx: int):
        check_task_exists(task_type, task_idx)
        if suite["is_initialized"]:
            raise RuntimeError("initialize_task() is already called.")
        emulator.phone, suite["is_initialized"] = (
            open_environment(f"{TASK}:V1", seed=suite["seed"]),
            True,
        )
        return {"status": "success"}

    @app.post("/task/tear_down")
    def tear_down(task_type: str, task_idx: int):
        check_task_exists(task_type, task_idx)
        emulator.get_running_phone()
        emulator.phone, suite["is_initialized"] = None, False
        return {"status": "success"}

    @app.get("/task/score")
    def get_score(task_type: str, task_idx: int):
        check_task_exists(task_type, task_idx)
        return {"score": emulator.get_running_phone().score()}

    @app.get("/task/goal")
    def get_goal(task_type: str, task_idx: int):
        check_task_exists(task_type, task_idx)
        return {"goal": open_environment(f"{TASK}:V1", seed=suite["seed"]).goal}

    return app


class InitRequest(BaseModel):
    device: str = "emulator-5554"


class TaskRequest(BaseModel):
    task_name: str
    req_device: str


class StepRequest(BaseModel):
    device: str
    action: dict[str, Any]


def build_xml_dump(tree):
    root = ElementTree.Element("hierarchy", rotation="0")
    frame = ElementTree.SubElement(root, "node", text="", bounds="[0,0][720,1600]")
    for widget, line in zip(tree.widgets, tree.text().split("\n"), strict=True):
        _, kind, text = line.split(" ", 2)
        node = {"class": f"android.widget.{kind}", "text": text}
        ElementTree.SubElement(frame, "node", node, bounds="[{},{}][{},{}]".format(*widget.bounds))
    return ElementTree.tostring(root, "unicode", xml_declaration=True)


def create_mobile_world_app(emulator):
    app, focus = emulator.create_app(), {}
    tags = {TASK: ["lang-en"], "AskMaps": ["agent-mcp"], "AskUser": ["agent-user-interaction"]}

    def check_device(device):
        if device != "emulator-5554" or not emulator.is_healthy:
            raise HTTPException(500, "Device is not healthy")

    @app.get("/health")
    def get_health():
        return {"ok": emulator.is_healthy, "devices": [], "device_status": {}}

    @app.post("/init")
    def init_device(request: InitRequest):
        check_device(request.device)
        return {"device": request.device, "viewport_size": [720, 1600]}

    @app.get("/screenshot")
    def get_screenshot(device: str, return_b64: bool = False):
        check_device(device)
        emulator.phone.observe(screenshot=True).screenshot.convert("RGBA").save(
            png := io.BytesIO(), "PNG", compress_level=1
        )
        return {"path": "s.png"} | (
            {"b64_png": base64.b64encode(png.getvalue())} if return_b64 else {}
        )

    @app.get("/xml")
    def get_xml(device: str, return_content: bool = False):
        check_device(device)
        if not emulator.can_dump_xml:
            raise TypeError("expected str, bytes or os.PathLike object, not AdbResponse")
        return {"path": "s.xml"} | (
            {"content": build_xml_dump(emulator.phone.phone.tree)} if return_content else {}
        )

    @app.post("/step")
    def execute_step(request: StepRequest):
        check_device(request.device)
        emulator.actions.append(request.action)
        kind, get, result = request.action["action_type"], request.action.get, ""
        if kind in ("click", "long_press", "double_tap"):
            focus.update(x=int(get("x")), y=int(get("y")))
            emulator.phone.act(Action(kind, **focus))
        elif kind == "input_text":
            emulator.phone.act(Action(kind, text=get("text"), **focus))
        elif kind == "scroll":
            emulator.phone.act(Action(kind, direction="up" if get("direction") == "up" else "down"))
        elif kind == "open_app":
            if emulator.phone.act(Action(**request.action)):
                raise HTTPException(500, "1 validation error for AdbResponse")
            result = "Events injected: 1"
        else:
            emulator.phone.act(Action(kind, text=get("text"), direction=get("direction")))
        return {"device": request.device, "action": request.action, "result": result}

    @app.get("/task/list")
    def list_tasks():
        return [{"name": name, "tags": task_tags, "apps": []} for name, task_tags in tags.items()]

    @app.get("/task/goal")
    def get_goal(task_name: str):
        return open_environment(f"{task_name}:V1", seed=0).goal

    @app.post("/task/init")
    def init_task(request: TaskRequest):
        check_device(request.req_device)
        emulator.phone = open_environment(f"{request.task_name}:V1", seed=0)
        return "OK"

    @app.get("/task/eval")
    def evaluate_task(request: TaskRequest):
        check_device(request.req_device)
        return {"score": emulator.get_running_phone().score(), "reason": "checked"}

    @app.post("/task/tear_down")
    def tear_down(request: TaskRequest):
        check_device(request.req_device)
        emulator.phone = None
        return "OK"

    return app
