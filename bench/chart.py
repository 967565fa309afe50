"""Draw a benchmark's JSON: untouched programs under cudamem, or its calls beside the best peer."""

import argparse
from pathlib import Path

from suite import documents
from suite.charts import peers, programs


def main() -> None:
    """Draw the chart that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="written by run.py")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.svg")
    parser.add_argument(
        "--peers", action="store_true", help="draw the calls, as for results without programs"
    )
    options = parser.parse_args()
    try:
        document = documents.read(options.results)
        chart = programs if programs.entries(document) and not options.peers else peers
        if not (chosen := chart.entries(document)):
            raise ValueError(f"{options.results} has no headline row with cudamem and a peer")
        chart.draw(chosen, document["machine"]["gpu"], options.output)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
