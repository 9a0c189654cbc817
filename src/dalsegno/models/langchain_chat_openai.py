"""Spare `ChatOpenAI` the conversion of its whole history for each Chat Completions request."""

from collections import defaultdict
from itertools import chain
from typing import Any

import langchain_openai

from dalsegno.models.langchain_messages import PerMessage

_converted: defaultdict[str, PerMessage[list[Any]]] = defaultdict(PerMessage)  # by the model's name


class ChatOpenAI(langchain_openai.ChatOpenAI):
    """The class of dalsegno's own copy of a model. It keeps the name, which tracers show."""

    def _get_request_payload(self, input_: Any, **options: Any) -> dict[str, Any]:
        whole = super()._get_request_payload
        if not isinstance(input_, list) or "messages" not in (payload := whole([], **options)):
            return whole(input_, **options)

        def convert(message: Any) -> Any:
            return whole([message], **options)["messages"]

        converted = _converted[self.model_name].map(convert, input_)
        return payload | {"messages": [*chain.from_iterable(converted)]}
