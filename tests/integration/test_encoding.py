import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support.spans import parse_line
from torch.profiler import record_function

import otelprof
from otelprof import _native

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)

odd_bytes = st.one_of(
    st.binary(max_size=40),
    st.text(max_size=40).map(str.encode),
    st.lists(
        st.sampled_from([b"\xed\xa0\x80", b"\xf4\x90", b"\xc0\xaf", b"\xe2\x82", b'"', b"\\", b"\n"])
    ).map(b"".join),
).map(lambda name: name.replace(b"\0", b""))
scalars = st.one_of(st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.text())
attributes = st.dictionaries(
    st.text(min_size=1, max_size=20), scalars | st.lists(scalars, max_size=5), max_size=8
)


@pytest.mark.usefixtures("exporter_on_a_thread")
@settings(seeded, max_examples=60)
@given(names=st.lists(odd_bytes, max_size=8), step_name=st.text(min_size=1), attributes=attributes)
@pytest.mark.slow
@pytest.mark.long
def test_any_names_and_attributes_decode(http_receiver, names, step_name, attributes):
    http_receiver.traces.clear()
    with otelprof.profile(level="steps"), otelprof.step(step_name, attributes):
        for name in names:
            with record_function(name):
                pass
    (step,) = http_receiver.steps
    assert step.name == step_name
    assert [name for name, _ in step.shape()] == [name.decode(errors="replace") for name in names]
    assert {key: step[key] for key in attributes} == attributes
    (request,) = http_receiver.traces
    assert parse_line(_native.otlp_json_line(request.SerializeToString())) == request


def test_json_is_the_otlp_dialect():
    span = {"trace_id": bytes(range(16)), "kind": 1, "start_time_unix_nano": 2**60}
    span["attributes"] = [{"key": "x", "value": {"double_value": math.nan}}]
    request = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": [span]}]}])
    assert _native.otlp_json_line(request.SerializeToString()) == (
        b'{"resourceSpans":[{"scopeSpans":[{"spans":[{"traceId":"000102030405060708090a0b0c0d0e0f","kind":1,'
        b'"startTimeUnixNano":"1152921504606846976","attributes":[{"key":"x","value":{"doubleValue":"NaN"}}]}]}]}]}\n'
    )


def test_long_and_unencodable_text_is_cut_between_characters(record):
    with record() as run, otelprof.step("a\ud800", {"long": "€" * 10_000}), record_function("€" * 10_000):
        pass
    assert run.steps[0].name == "a?"
    assert run.steps[0]["long"] == "€" * (8192 // 3)
    assert run.steps[0].shape()[0][0] == "€" * (1024 // 3)


def test_the_standard_limits_hold(record, monkeypatch):
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "8")
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "5")
    with record() as run, otelprof.step("s", {"thread.id": 0, "a": "€" * 9, "b": ["123456"], "c": 1}):
        pass
    (step,) = run.steps
    assert (step["a"], step["b"], len(step.attributes)) == ("€" * 5, ["12345"], 8)
    assert step.proto.dropped_attributes_count == 2


@pytest.mark.parametrize("value", [torch.ones(2), None, 2**70, {"a": 1}, [[1]]], ids=repr)
def test_an_attribute_that_is_not_allowed_is_dropped_and_counted(record, capfd, value):
    with record() as run, otelprof.step("s", {"bad": value, "good": 0}):
        pass
    assert (run.steps[0].get("bad"), run.steps[0]["good"]) == (None, 0)
    assert run.dropped == {("attributes", "invalid"): 1}
    assert "attribute 'bad' of step 's' is dropped" in capfd.readouterr().err


def test_a_large_trace_is_split_into_requests_that_grpc_takes(http_receiver):
    with otelprof.profile(level="ops", max_spans=0), otelprof.step("many"):
        for _ in range(30_000):
            torch.empty(0)
    assert len(http_receiver.steps[0].find("aten::empty")) == 30_000
    assert 1 < max(request.ByteSize() for request in http_receiver.traces) / 2**20 < 1.1
