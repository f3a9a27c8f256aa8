"""`umbel.predict`."""

from umbel.cocoa.results import Predictions
from umbel.files import File
from umbel.memory import refusing_memory_errors


@refusing_memory_errors("predicting these rows")
def predict(
    model: File,
    data: File,
    *,
    decimal: str | None = None,
    header: bool | None = None,
    skip_broken_rows: bool = False,
) -> Predictions:
    """Apply a model that `train_cocoa` has saved to new rows, encoded as the training rows were.

    Args:
        model: The file that was given as `out`.
        data: A table with the columns that the model uses, or LIBSVM if it was trained on that.
        decimal: The decimal mark, where the table leaves doubt.
        header: Whether the table has a header. By default, it has if the training table had.
        skip_broken_rows: Leave out the rows that cannot be read.

    Raises:
        InputError: One of the files is wrong, or they do not belong together.
    """
    from umbel.cocoa.model_file import read_model
    from umbel.cocoa.prediction import predict_rows
    from umbel.datasets.reader import read_new_rows

    linear = read_model(model)
    dataset = read_new_rows(
        data,
        linear.encoding.schema if linear.encoding else None,
        decimal=decimal,
        header=header,
        skip_broken_rows=skip_broken_rows,
    )
    return predict_rows(linear, dataset)
