"""Telling a report's files by their content, where no ledger lists them.

Reports of format 1 have none, and a copy may leave the hidden file behind. The page is the witness:
it holds each figure and each table that was written with it.
"""

import re
from base64 import b64encode
from collections.abc import Collection, Iterator
from html import unescape
from pathlib import Path

from valuerl.reports.tables import Table

PAGE = "report.html"
_PAGE_MARKS = ('<a href="#findings">Findings</a>', '<h2 id="settings">Settings</h2>')
_RUN, _PAIR = "env,variant,seed", "envs,variant,versus,fewest_seeds"
_CHANCE = "probability,probability_low,probability_high"
_HEADERS = {
    "summary": "env,variant,seeds,finished,failed,steps,final_episodes,capped_episodes,"
    "final_return,final_return_low,final_return_high,final_return_std,final_iqm,final_iqm_low,"
    "final_iqm_high,final_clipped_return,final_clipped_return_low,final_clipped_return_high,q_bias,"
    "q_bias_low,q_bias_high,solved_at,solved,unsolved,median_steps_to_solve,protocol",
    "scores": f"{_RUN},status,steps,policy_step,final_episodes,capped_episodes,final_return,"
    "final_clipped_return,q_bias,q_bias_share,steps_to_solve,seconds_to_solve,wall_seconds,folder",
    "curves": f"{_RUN},step,scheduled_step,member,episode,return,clipped_return,length,capped,"
    "q_bias,q_bias_steps,q_bias_visited",
    "training": f"{_RUN},step,scheduled_step,updates,episodes,return,clipped_return,loss,mean_q,"
    "entropy,greedy_share,alpha",
    "robustness": f"{_RUN},kind,level,episodes,capped_episodes,mean_return,std_return,"
    "mean_clipped_return",
    "comparisons": f"{_PAIR},measure,mean,versus_mean,p,adjusted_p,verdict,winner",
    "decisions": "env,variant,against,measure,seeds,difference,difference_low,difference_high,"
    "verdict,margin,against_env",
    "improvement": f"{_PAIR},{_CHANCE}",
    "pooled": "variant,envs,runs,normalised_iqm,normalised_iqm_low,normalised_iqm_high",
}
_TABLE = re.compile(
    r'<summary>([^<]*) <span.*\n<p class="quiet">([^<]*)</p>\s*<div class="scroll"><table>'
    r"((?s:.*?))</table>"
)


def recognised(home: Path, names: Collection[str]) -> list[str]:
    """Those of these files that belong to the report whose page is among them."""
    page = _text(home / PAGE) if PAGE in names else ""
    if not all(mark in page for mark in _PAGE_MARKS):
        return []
    tables = {text for table in _tables(page) for text in (table.markdown(), table.latex())}

    def belongs(path: Path) -> bool:
        match path.suffix:
            case ".toml":
                return f"<pre>{_text(path)}</pre>" in unescape(page)
            case ".csv" if path.stem == "trials":
                return _text(path).startswith("env,variant,trial,state,error,steps,score,folder")
            case ".csv":
                header, usual = _text(path).partition("\n")[0], _HEADERS.get(path.stem)
                if path.stem == "comparisons":  # Format 1 lacks these columns.
                    header = header.removesuffix(f",{_CHANCE}")
                more = header.removeprefix(f"{usual},").split(",")  # An algorithm's own figures.
                is_longer = path.stem == "training" and header.startswith(f"{usual},")
                return header == usual or (is_longer and all(f">{name}<" in page for name in more))
            case ".md" | ".tex":
                return _text(path) in tables
            case ".png":
                return path.is_file() and f',{b64encode(path.read_bytes()).decode()}"' in page
            case ".pdf":  # Matplotlib dates a figure, unless it is told not to.
                text = _text(path)
                undated = "/Creator (Matplotlib" in text and "/CreationDate" not in text
                return undated and belongs(path.with_suffix(".png"))
        return path == home / PAGE

    return [name for name in names if belongs(home / name)]


def _tables(page: str) -> Iterator[Table]:
    for title, caption, grid in _TABLE.findall(page):
        header, *rows = (
            [unescape(cell) for cell in re.findall(r"<t[hd][^>]*>([^<]*)", row)]
            for row in grid.split("<tr>")[1:]
        )
        yield Table(unescape(title), unescape(caption), header, rows, grid.count('scope="col">'))


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
