"""Name what a picture shows: python examples/classify.py [MODEL PICTURE [--labels FILE]]"""

import argparse

import strop
from strop.examples import EXAMPLES
from strop.tools.images import ImageReader
from strop.tools.labels import read_labels, top_classes
from strop.tools.tensors import to_real


def main() -> None:
    digits = EXAMPLES["digits"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=digits.model)
    parser.add_argument("picture", nargs="?", default=digits.sample)
    parser.add_argument("--labels", help="class names, one a line; by default the model's own")
    arguments = parser.parse_args()

    model = strop.load(arguments.model)
    # The reader fits the picture to the input's size, layout and dtype. Any array of that shape would do.
    image = ImageReader(model.inputs[0], metadata=model.metadata).read(arguments.picture)
    scores = to_real(model(image), model.outputs[0])

    labels = read_labels(arguments.labels) if arguments.labels else model.metadata.get("labels")
    for prediction in top_classes(scores, labels, 3):
        print(f"{prediction.score:.2f}  {prediction.label}")


if __name__ == "__main__":
    main()
