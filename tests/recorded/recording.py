"""The command line that both recorders share."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np


def write_cases(
    framework: str, cases: Mapping[str, Any], record: Callable[[Any, np.random.Generator], Any]
) -> None:
    """Write one JSON file per case."""
    parser = argparse.ArgumentParser(description=f"Record {framework}'s recurrent operators.")
    parser.add_argument("seed", type=int)
    parser.add_argument("out_dir", type=Path)
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)
    for name, case in cases.items():
        rng = np.random.default_rng([args.seed, *name.encode()])
        text = json.dumps(record(case, rng), separators=(",", ":"), allow_nan=False)
        path = args.out_dir / f"{framework.lower()}_{name}.json"
        path.write_text(text + "\n", encoding="utf-8")
