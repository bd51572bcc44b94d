"""Compare the scalers on real columns, and draw the picture in docs/choosing.md.

python examples/choosing.py [picture.png]
"""

import argparse

from sklearn.datasets import load_breast_cancer

import gpuscale as gs


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the scalers on real columns.")
    parser.add_argument("picture", nargs="?", default="choosing.png", help="where to save it")
    picture = parser.parse_args().picture

    tumours = load_breast_cancer(as_frame=True).data
    comparison = gs.compare(tumours, columns=["mean smoothness", "area error", "mean concavity"])
    print(comparison)
    comparison.plot().savefig(picture, dpi=110)
    print(f"\nSaved {picture}")


if __name__ == "__main__":
    main()
