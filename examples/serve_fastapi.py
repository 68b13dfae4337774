"""A language model server in which each request's trace holds the ops that served it.

    pip install ".[instrument]" opentelemetry-instrumentation-fastapi fastapi uvicorn transformers
    OTELPROF_BUDGET=5% opentelemetry-instrument uvicorn --app-dir examples serve_fastapi:app --workers 2
    curl 'localhost:8000/generate?prompt=Profilers+are'

The only profiler code is the decorator. Without it, ops are reported in windows of their own.
"""

import torch
from fastapi import FastAPI
from transformers import AutoModelForCausalLM, AutoTokenizer

import otelprof

MODEL = "distilbert/distilgpt2"

app = FastAPI()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)


@app.get("/generate")
@otelprof.step("generate", attributes={"model": MODEL})
@torch.inference_mode()
def generate(prompt: str, tokens: int = 16) -> dict[str, str]:
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=min(tokens, 256), pad_token_id=tokenizer.eos_token_id)
    otelprof.count("tokens", output.shape[1] - inputs.input_ids.shape[1])
    return {"text": tokenizer.decode(output[0])}
