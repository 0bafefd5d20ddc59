"""The loop of `agent`: the model calls a tool, reads its result, and goes on until it answers.

A model this small seldom makes a tool call of its own accord, but it does continue examples. So
its actions are lines of text, which a regular expression keeps well formed. With a model that was
trained on tool calls, pass `tools` to the writer instead, and read its `tool_calls`."""

import operator
from typing import Any

from PIL import Image

from omnistage import DiffusionOutput, StageHandle, TextOutput
from omnistage.stage_configs.quickstart import caption

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
NUMBER = r"-?[0-9]{1,15}(\.[0-9]{1,15})?"
ANSWER = r" answer: [^\n]{1,300}\n"
ACTION = rf" paint: [^\n]{{1,80}}\n| calculate: {NUMBER} [-+*/] {NUMBER}\n|{ANSWER}"
EXAMPLES = """\
An assistant has two tools: paint and calculate. It never does arithmetic by itself.

User: What is 17 plus 25?
Action: calculate: 17 + 25
Result: 42
Action: answer: 17 plus 25 is 42.

User: Draw a lake in the morning.
Action: paint: a lake in the morning
Result: painted
Action: answer: Here is a lake in the morning.

User: Which planet is the largest?
Action: answer: Jupiter is the largest planet.

User: Could you paint snowy hills, and multiply 6 by 70?
Action: paint: snowy hills
Result: painted
Action: calculate: 6 * 70
Result: 420
Action: answer: Here are snowy hills, and 6 times 70 is 420.

User: Good evening!
Action: answer: Good evening! How can I help?

User: What is 19 times 46?
Action: calculate: 19 * 46
Result: 874
Action: answer: 19 times 46 is 874.

User: Divide 910 by 14.
Action: calculate: 910 / 14
Result: 65
Action: answer: 910 divided by 14 is 65.
"""


async def agent(
    prompt: str,
    writer: StageHandle[TextOutput],
    painter: StageHandle[DiffusionOutput],
    history: list[dict[str, Any]] | None = None,
    max_steps: int = 4,
) -> dict[str, Any]:
    """Return the model's `answer`, the `images` that it had painted, and its `steps`."""
    messages = [*(history or ()), {"role": "user", "content": prompt}]
    transcript = EXAMPLES + "".join(map(_line, messages))
    images: list[Image.Image] = []
    steps: list[dict[str, str]] = []
    while True:
        allowed = ACTION if len(steps) < max_steps else ANSWER
        line = (await writer(prompt=f"{transcript}Action:", regex=allowed)).text
        tool, _, argument = line.strip().partition(": ")
        if tool == "answer":
            return {"answer": argument, "images": images, "steps": steps}
        if tool == "paint":
            # The toy needs a sky and a terrain. These two apply where the argument names none.
            scene = caption(f"{argument}, noon, sea")
            images += (await painter(prompt=scene)).images
            result = "painted"
        else:
            result = calculate(argument)
        steps.append({"tool": tool, "argument": argument, "result": result})
        transcript += f"Action: {tool}: {argument}\nResult: {result}\n"


def _line(message: dict[str, Any]) -> str:
    start = "Action: answer:" if message["role"] == "assistant" else "\nUser:"
    return f"{start} {' '.join(str(message['content']).split())}\n"


def calculate(expression: str) -> str:
    left, symbol, right = expression.split()
    try:
        return f"{OPERATORS[symbol](float(left), float(right)):.15g}"
    except ZeroDivisionError:
        return "undefined"
