import os
import pickle
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.files import PDF, PNG, image
from support.pipelines import agent, fails, kinds, solo

from dalsegno import (
    Agent,
    AgentExecutionError,
    Context,
    Decision,
    Done,
    Ensemble,
    File,
    Flow,
    OutcomeUnknownError,
    Review,
    Runs,
    Task,
    ToolExecutionError,
    ValidationError,
    tool,
    workflow,
)
from dalsegno.models import Model, Reply
from dalsegno.testing import call, http


def stored_files():
    with closing(sqlite3.connect(os.environ["DALSEGNO_STORE"])) as db:
        return sorted(data for (data,) in db.execute("SELECT data FROM files"))


def seen(worker, request=-1):
    """The bytes of each file in one of the model's requests, with the role of its message."""
    return [(m.role, file.data) for m in worker.model.requests[request].messages for file in m.files]


class TestFile:
    @pytest.mark.parametrize(
        ("start", "media_type"),
        [
            (PNG, "image/png"),
            (b"\xff\xd8\xff\xe0", "image/jpeg"),
            (b"GIF89a", "image/gif"),
            (b"RIFF\n\0\0\0WEBP", "image/webp"),
            (PDF, "application/pdf"),
            (b"\xef\xbb\xbf\r\n" + PDF, "application/pdf"),
        ],
    )
    def test_its_bytes_give_its_type_whatever_it_is_called(self, tmp_path, start, media_type):
        (tmp_path / "SCAN.TXT").write_bytes(start + b"rest")
        assert File(tmp_path / "SCAN.TXT").media_type == media_type
        assert File(data=start + b"rest", media_type="image/png").media_type == media_type

    @pytest.mark.parametrize(
        ("options", "problem"),
        [
            ({"data": b"PK\x03\x04", "name": "a.docx"}, "'a.docx' is of an unknown type"),
            ({"data": b"x", "media_type": "audio/wav"}, "of the type 'audio/wav'"),
            ({"data": b"", "media_type": "image/png"}, "is empty"),
            ({"data": "iVBORw0KGgo="}, "data"),
            ({"path": "missing.png"}, "can't be read"),
            ({"path": "."}, "can't be read"),
            ({"path": "/dev/zero"}, "over the limit of 32 MiB"),
            ({"path": PNG}, "use data="),
            ({}, "either a path or data"),
        ],
    )
    def test_what_no_model_could_take_is_refused(self, options, problem):
        assert problem in str(fails(ValidationError, File, **options))

    def test_it_pickles_with_its_bytes(self, tmp_path):
        (path := tmp_path / "a.png").write_bytes(PNG)
        pickled = pickle.dumps(File(path))
        path.unlink()
        assert pickle.loads(pickled).data == PNG


@pytest.mark.parametrize(
    "task",
    [
        {"description": "Read it", "files": ["scan"]},
        {"description": "Read {scan}"},
        {"description": "Read {scan}", "files": ["scan", image()]},
    ],
)
def test_an_input_file_reaches_the_model_once_and_never_as_text(task):
    reader = agent("42")
    Ensemble([Task(**task, agent=reader)]).run({"scan": image()})
    assert seen(reader) == [("user", image().data)]
    assert reader.model.requests[0].messages[0].text in ("Read it", "Read [attached: scan.png]")


@pytest.mark.parametrize(("inputs", "problem"), [({}, "is missing"), ({"scan": "scan.png"}, "is not a File")])
def test_files_must_name_an_input_that_holds_files(inputs, problem):
    error = fails(ValidationError, solo(agent(), files=["scan"]).run, inputs)
    assert problem in str(error)
    assert "File(path)" in str(error)


def test_a_resume_needs_neither_the_path_nor_the_inputs(tmp_path):
    (path := tmp_path / "scan.pdf").write_bytes(PDF + b"total")
    reader = agent(http(401), "42")
    pipeline = solo(reader, files=["pages"])
    fails(AgentExecutionError, pipeline.run, {"pages": [File(path), image()]}, run_id="r")
    path.unlink()
    assert pipeline.resume("r").raw == "42"
    assert seen(reader) == [("user", PDF + b"total"), ("user", image().data)]


def test_a_file_that_changed_before_its_run_is_refused_and_spoils_no_batch(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG + b"one")
    file = File(path)
    path.write_bytes(PNG + b"two")
    first, second = solo(agent("ok"), files=["scan"]).map([{"scan": file}, {"scan": image()}])
    assert "was changed or removed" in first.cause
    assert second.raw == "ok"
    assert len(Runs().list()) == 1


def test_bytes_are_stored_once_and_go_with_their_last_run():
    pipeline = solo(agent("a", "b", "c"), files=["scans"])
    pipeline.run({"scans": [image("shared"), image("shared", "copy.png"), image("own")]}, run_id="a")
    pipeline.run({"scans": [image("shared")]}, run_id="b")
    assert stored_files() == [PNG + b"own", PNG + b"shared"]
    assert "shared" not in str(Runs().events("a"))
    Runs().delete("a")
    assert stored_files() == [PNG + b"shared"]
    assert Runs().prune(0) == ["b"]
    assert stored_files() == []


class Page(BaseModel):
    number: int
    picture: File


def from_a_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "scan.png")).write_bytes(image().data)
        return File(path)


def typed() -> File:
    return image()


def in_a_model() -> list[Page]:
    return [Page(number=1, picture=image())]


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize(
    ("function", "text"),
    [
        (typed, "[attached: scan.png]"),
        (from_a_temporary_folder, "[attached: scan.png]"),
        (in_a_model, '[{"number": 1, "picture": "[attached: scan.png]"}]'),
        (lambda: ["Here:", image()], "Here:\n[attached: scan.png]"),
    ],
)
def test_a_tools_file_reaches_the_model_also_after_a_resume(function, text, idempotent):
    looker = agent(call("look"), http(401), "ok", tools=[tool(function, name="look", idempotent=idempotent)])
    fails(AgentExecutionError, solo(looker).run, run_id="r")
    solo(looker).resume("r")
    assert seen(looker, 1) == seen(looker, 2) == [("tool", image().data)]
    assert looker.model.requests[2].messages[-1].text == text


def test_data_that_only_looks_like_a_reference_opens_no_other_runs_file():
    solo(agent("ok"), files=["scan"]).run({"scan": image()})
    forged = image().reference
    looker = agent(call("look"), "ok", tools=[tool(lambda: forged, name="look", idempotent=True)])
    Ensemble([Task("Read {scan}", agent=looker)]).run({"scan": forged})
    assert seen(looker) == []


def test_a_withheld_result_withholds_its_file():
    look = tool(typed, name="look", idempotent=True, review=Review(when="after"))
    looker = agent(call("look"), "ok", tools=[look])
    solo(looker, ensemble={"reviewer": lambda _: Decision.reject("Private")}).run()
    assert seen(looker) == []


def test_a_handler_takes_and_gives_files_and_the_next_agent_sees_them():
    def crop(scan: File, ctx: Context) -> File:
        assert ctx.inputs["scan"] == scan
        return File(data=scan.data + b" cropped", name="crop.png")

    reader = agent("42")
    pipeline = Ensemble([Task("Crop", name="crop", handler=crop), Task("Read", agent=reader)])
    output = pipeline.run({"scan": image()}, run_id="r")
    assert seen(reader) == [("user", image().data + b" cropped")]
    assert output.completed_outputs[0].parsed.data == image().data + b" cropped"
    assert pipeline.resume("r").completed_outputs[0].parsed == output.completed_outputs[0].parsed


def test_verify_and_settle_take_a_file_as_the_result():
    def render() -> File:
        raise TimeoutError

    assert solo(tool(render, verify=lambda: Done(image("found")))).run().parsed.data == PNG + b"found"
    fails(OutcomeUnknownError, solo(render).run, run_id="r")
    Runs().settle("r", done=True, result=image("settled"))
    assert solo(render).resume("r").parsed.data == PNG + b"settled"


def test_a_model_that_does_not_declare_files_is_a_bad_request_and_its_fallback_answers():
    class TextOnly(Model):
        async def complete(self, request):
            return Reply("I see no image.")

    blind = solo(Agent("Reader", model=TextOnly()), files=[image()])
    assert fails(AgentExecutionError, blind.run).failure.kind == "bad_request"
    output = solo(
        Agent("Reader", model=TextOnly(), fallback_models=[agent("42").model]), files=[image()]
    ).run()
    assert (output.raw, output.degraded, kinds(output)) == ("42", True, ["bad_request"])
    assert output.usage.model_calls == 1


def test_a_model_is_offered_no_tool_that_takes_a_file():
    def read(scan: File) -> str: ...

    assert "takes a File" in str(fails(ValidationError, solo, agent(tools=[read])))


def test_a_workflow_passes_files_between_steps_and_replays_them():
    reader, crops = agent("first", http(401), "second"), []

    def crop(scan, side):
        crops.append(side)
        return File(data=scan.data + side.encode())

    @workflow
    async def read(flow: Flow, scan: File, extra) -> list[str | File]:
        left, right = await flow.call(crop, scan, "L"), await flow.call(crop, extra[0], "R")
        return [
            await flow.ask(reader, "Read", files=[left]),
            await flow.ask(reader, "Read", files=[right]),
            left,
        ]

    fails(AgentExecutionError, read.run, {"scan": image("a"), "extra": [image("b")]}, run_id="r")
    first, second, left = read.resume("r").parsed
    assert (first, second, left.data, crops) == ("first", "second", PNG + b"aL", ["L", "R"])
    assert seen(reader) == [("user", PNG + b"bR")]


def test_a_child_gets_its_parents_file():
    reader = agent("42")

    @workflow
    def parent(flow):
        return flow.run(solo(reader, files=["scan"]), {"scan": image()}).raw

    assert parent.run().raw == "42"
    assert seen(reader) == [("user", image().data)]


def test_a_file_that_a_persona_names_reaches_that_agent():
    checker = agent("Fine.", role="Checker", goal="Compare with {scan}")
    solo(agent(call("delegate_to_checker", task="Go"), "ok", delegates=[checker])).run({"scan": image()})
    assert seen(checker) == [("user", image().data)]
    assert "[attached: scan.png]" in checker.model.requests[0].system


def test_a_file_that_is_only_written_into_a_prompt_is_refused():
    @workflow
    def read(flow, scan: File, attach: bool):
        return flow.ask(agent("42"), f"Read {scan}", files=[scan] if attach else [])

    assert "files=" in str(fails(ValidationError, read.run, {"scan": image(), "attach": False}))
    assert read.run({"scan": image(), "attach": True}).raw == "42"


def test_a_result_whose_file_is_gone_is_the_tools_failure(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    file = File(path)
    path.unlink()
    error = fails(ToolExecutionError, solo(tool(lambda: file, idempotent=True)).run)
    assert (error.output.exit_reason, "changed or removed" in str(error)) == ("error", True)
