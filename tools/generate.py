"""Writes every generated file. The manifests come last, since they embed the CRDs and the chart's version."""

from pathlib import Path

from tools import crds, manifests, reference


def main() -> None:
    root = Path(__file__).resolve().parent.parent
    for render in (crds.render, reference.render, manifests.render_chart_version, manifests.render):
        for path, text in render().items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)


if __name__ == "__main__":
    main()
