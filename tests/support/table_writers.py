"""Writers of a samples-by-features table in each supported file format.

A format writer takes `frame`, a `path` without an extension and a `random_state` for shuffling
rows. It returns the manifest keys of a view that reads the file.
"""

import gzip
import warnings
from pathlib import Path

import numpy as np
import pandas as pd


def melt_frame(frame):
    """Return `frame` in long format, with the columns `id`, `assay` and `value`."""
    long_table = (
        frame.rename_axis("id").reset_index().melt("id", var_name="assay", value_name="value")
    )
    return long_table.astype({"id": str, "assay": str})


def write_wide_csv(frame, path, random_state):
    frame.rename_axis("sample").to_csv(f"{path}.csv")
    return {"file": f"{path}.csv"}


def write_long_csv(frame, path, random_state):
    shuffled_rows = melt_frame(frame).dropna().sample(frac=1, random_state=random_state)
    shuffled_rows.to_csv(f"{path}.csv", index=False)
    keys = {"sample_column": "id", "feature_column": "assay", "value_column": "value"}
    return {"file": f"{path}.csv", **keys}


def write_long_parquet(frame, path, random_state):
    keys = write_long_csv(frame, path, random_state)
    Path(keys["file"]).unlink()
    melt_frame(frame).astype({"id": "category"}).to_parquet(f"{path}.parquet", row_group_size=700)
    return keys | {"file": f"{path}.parquet"}


def write_sample_files(frame, path, random_state):
    """Write one Salmon file per sample, with the rows of every second file shuffled."""
    for sample_index, (sample, row) in enumerate(frame.iterrows()):
        table = pd.DataFrame({"Length": 9, "EffectiveLength": 8, "TPM": 1, "NumReads": row})
        Path(path, sample).mkdir(parents=True)
        if sample_index % 2:
            table = table.sample(frac=1, random_state=random_state)
        table.rename_axis("Name").to_csv(Path(path, sample, "quant.sf"), sep="\t")
    return {
        "file": f"{path}/{{sample}}/quant.sf",
        "feature_column": "Name",
        "value_column": "NumReads",
    }


def write_htseq(frame, path, random_state):
    Path(path).mkdir()
    for sample, row in frame.iterrows():
        text = row.to_csv(sep="\t", header=False, na_rep="NA") + "__no_feature\t7\n"
        Path(path, f"{sample}.counts.gz").write_bytes(gzip.compress(text.encode()))
    return {"file": str(path), "header": "false", "value_column": "2"}


def write_maxquant(frame, path, random_state):
    """Write a MaxQuant protein table with one decoy row and one contaminant row."""
    table = pd.concat(
        [frame.T.add_prefix("Peptides ") * 0, frame.T.add_prefix("LFQ intensity ")], axis=1
    )
    table = pd.concat([table.iloc[:2].set_axis(["REV__1", "CON__1"]), table]).copy()
    table["Reverse"] = ["+"] + [""] * (len(table) - 1)
    table["Potential contaminant"] = ["", "+"] + [""] * (len(table) - 2)
    lines = table.rename_axis("Protein IDs").to_csv(sep="\t", na_rep="NaN").splitlines()
    Path(f"{path}.txt").write_text("".join(f"{line.rstrip()}\n" for line in lines))
    flags = {"Reverse": "+", "Potential contaminant": "+"}
    return {"file": f"{path}.txt", "sample_columns": "LFQ intensity {sample}", "drop_rows": flags}


def write_gct(frame, path, random_state, sample_metadata=None):
    if sample_metadata is None:
        sample_metadata = pd.DataFrame({"dose": 5}, frame.index)
    table = pd.concat([sample_metadata.T, frame.T.astype(object)]).copy()
    table.insert(0, "entrez", range(len(table)))
    preamble = f"#1.3\n{frame.shape[1]}\t{len(frame)}\t1\t{sample_metadata.shape[1]}\n"
    Path(f"{path}.gct").write_text(preamble + table.rename_axis("id").to_csv(sep="\t"))
    return {"file": f"{path}.gct"}


def build_anndata(frame, obs=None, sparse=False):
    """Return an AnnData with `frame` in the layer `counts` and zeros in `X`."""
    import anndata
    from scipy.sparse import csc_matrix

    values = frame.to_numpy(np.float32)
    obs = pd.DataFrame(index=frame.index) if obs is None else obs
    layers = {"counts": csc_matrix(values) if sparse else values}
    return anndata.AnnData(values * 0, obs, pd.DataFrame(index=frame.columns), layers=layers)


def save_hdf5(dataset, path):
    """Write the AnnData or MuData `dataset` to `path`."""
    import anndata

    with (
        warnings.catch_warnings(action="ignore"),
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        # anndata 0.12.6 cannot write the string dtype of pandas 3, so convert it to object.
        for container in (dataset, *getattr(dataset, "mod", {}).values()):
            for table in (container.obs, container.var):
                table.index = table.index.astype(object)
                for name in table.select_dtypes(exclude=["number", "bool"]):
                    column = table[name].astype(object)
                    table[name] = pd.Categorical(column, pd.Index(column.dropna().unique(), object))
        dataset.write(path)


def build_mudata(views, obs=None):
    """Return a MuData with one sparse modality for each frame in `views`."""
    import mudata

    with warnings.catch_warnings(action="ignore"):
        dataset = mudata.MuData(
            {name: build_anndata(frame, sparse=True) for name, frame in views.items()}
        )
    if obs is not None:
        for name in obs:
            dataset.obs[name] = obs[name]
    return dataset


def write_h5ad(frame, path, random_state):
    save_hdf5(build_anndata(frame), f"{path}.h5ad")
    return {"file": f"{path}.h5ad", "layer": "counts"}


def write_h5mu(frame, path, random_state):
    save_hdf5(
        build_mudata({"other": frame.iloc[:3, :2].add_prefix("o"), "own": frame}), f"{path}.h5mu"
    )
    return {"file": f"{path}.h5mu", "modality": "own", "layer": "counts"}


def write_transcripts(frame, path, random_state):
    """Write each feature as two transcripts of half its value, and a map that sums them."""
    transcript_values = pd.concat(
        [(frame / 2).add_suffix(suffix) for suffix in ("-201", "-202")], axis=1
    )
    feature_map = pd.DataFrame({"tx": transcript_values.columns, "gene": [*frame.columns] * 2})
    feature_map.to_csv(f"{path}.map.csv", index=False)
    keys = {"file": f"{path}.map.csv", "from_column": "tx", "to_column": "gene", "merge": "sum"}
    return write_wide_csv(transcript_values.T.T, path, random_state) | {"feature_map": keys}


FORMAT_WRITERS = (
    write_long_csv,
    write_long_parquet,
    write_sample_files,
    write_htseq,
    write_maxquant,
    write_gct,
    write_h5ad,
    write_h5mu,
    write_transcripts,
)
