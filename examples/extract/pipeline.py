"""Pull invoice details out of a batch of messages. The messages are made up.

    dalsegno run examples/extract/pipeline.py --each examples/extract/messages.jsonl --key id

One message has no invoice in it. It fails, the others complete, and the same command tries only that one
again. With MODEL unset, a regular expression stands in for the model.
"""

import json
import os
import re
from datetime import date

from pydantic import BaseModel

from dalsegno import Agent, Ensemble, Task
from dalsegno.testing import ScriptedModel


class Invoice(BaseModel):
    number: str
    amount: float
    due: date


def stand_in(request):
    patterns = {"number": r"INV-\d+", "amount": r"\d+\.\d\d", "due": r"\d{4}-\d\d-\d\d"}
    found = {name: re.search(pattern, request.messages[0].text) for name, pattern in patterns.items()}
    return json.dumps({name: match[0] for name, match in found.items() if match})


model = os.environ.get("MODEL") or ScriptedModel(respond=stand_in, name="stand-in")
reader = Agent("Bookkeeper", goal="Copy figures exactly, and never guess one", model=model)

ensemble = Ensemble(
    name="extract",
    tasks=[
        Task("Find the invoice in this message:\n{text}", name="invoice", agent=reader, output_type=Invoice)
    ],
)
