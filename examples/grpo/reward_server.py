"""Scores texts by how positive they are. POST a JSON list of texts to /score, and get a list of numbers from 0 to 1."""

import argparse
import http.server
import json

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=8000)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model).to(device).eval()


@torch.no_grad()
def score(texts):
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
    return model(**inputs).logits.softmax(-1)[:, model.config.label2id["POSITIVE"]].tolist()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer("ok")

    def do_POST(self):
        self.answer(score(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_request(self, *_):
        """Only errors are logged."""


server = http.server.HTTPServer((args.host, args.port), Handler)
print(f"scoring with {args.model} on {device}")
server.serve_forever()
