"""Find objects with an SSD, and draw them: python examples/detect.py MODEL PICTURE OUT [--labels FILE]"""

import argparse

import strop
from strop.tools.detections import find_detections
from strop.tools.draw import draw
from strop.tools.images import ImageReader, open_picture
from strop.tools.labels import read_labels
from strop.tools.tensors import to_real


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("picture")
    parser.add_argument("out", help="where to save the picture with its boxes")
    parser.add_argument("--labels", help="class names, one a line; by default the model's own")
    arguments = parser.parse_args()

    model = strop.load(arguments.model)
    reader = ImageReader(model.inputs[0], metadata=model.metadata)
    results = model.run({model.inputs[0].name: reader.read(arguments.picture)})

    labels = read_labels(arguments.labels) if arguments.labels else model.metadata.get("labels")
    found = find_detections({output.name: to_real(results[output.name], output) for output in model.outputs}, labels)
    if found is None:
        raise SystemExit(f"the outputs {list(results)} are not boxes, classes and scores")

    # Boxes come as shares of what the model saw.
    size = open_picture(arguments.picture).size
    found = [detection.placed(reader.window(size), size) for detection in found]
    for detection in found:
        print(f"{detection.score:.2f}  {detection.label}  {detection.box}")
    draw(arguments.picture, found, arguments.out)


if __name__ == "__main__":
    main()
