"""How often the alias match agrees with the human verdicts that EVOUNA publishes for TriviaQA answers."""

import json

from common import parser, show
from sklearn.metrics import cohen_kappa_score

import layerprobe as lp
from layerprobe.data.grading import matches

SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")


def main():
    path = parser(__doc__).parse_args().data / "triviaqa/evouna_TQ.json"
    rows = list(zip(json.loads(path.read_bytes()), lp.read_quiz(path).rows.aliases, strict=True))
    verdicts = {
        system: [
            (matches(str(row[f"answer_{system}"]), aliases), row[f"judge_{system}"])
            for row, aliases in rows
            if not row["improper"] and isinstance(row[f"judge_{system}"], bool)
        ]
        for system in SYSTEMS
    }
    verdicts["all"] = [pair for pairs in verdicts.values() for pair in pairs]
    show(
        {
            "system": system,
            "answers": len(pairs),
            "agreement": sum(ours == human for ours, human in pairs) / len(pairs),
            "kappa": cohen_kappa_score(*zip(*pairs, strict=True)),
            "too strict": pairs.count((False, True)),
            "too lenient": pairs.count((True, False)),
        }
        for system, pairs in verdicts.items()
    )


if __name__ == "__main__":
    main()
