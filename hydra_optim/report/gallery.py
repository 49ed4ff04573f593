"""Which pictures a ranking gets. A picture with nothing to show is left out."""

from dataclasses import dataclass
from itertools import combinations

from hydra_optim import files
from hydra_optim.report import key_plots, setting_plots, tuning_plots
from hydra_optim.sweeps.ranking import Ranking

_MOST_KEYS = 8
_MOST_PAIRS = 6


@dataclass
class PictureGroup:
    title: str
    caption: str
    pictures: dict[str, bytes]  # PNG files, by their description


def draw_sections(ranking: Ranking) -> list[PictureGroup]:
    lines = setting_plots.read_lines(ranking)
    sections = [_against_keys(ranking), _curves(ranking, lines), _depths(ranking, lines), _layers(lines)]
    return [section for section in sections if section.pictures]


def _against_keys(ranking: Ranking) -> PictureGroup:
    pictures = {}
    keys = ranking.keys[:_MOST_KEYS] if ranking.ranked else []
    pairs = list(combinations(keys, 2))[:_MOST_PAIRS]
    for across, up in pairs:
        pictures[f"{ranking.goal.metric} against {across} and {up}"] = key_plots.draw_pair(ranking, across, up)
    for key in keys:
        if len({setting.values[key] for setting in ranking.ranked}) > 1:
            pictures[f"{ranking.goal.metric} against {key}"] = key_plots.draw_metric(ranking, key)
    caption = "The best setting has a frame or a star."
    if len(pictures) > len(pairs):
        caption += " A line joins settings that differ in one key alone. Bars are the spread over seeds."
    if len(keys) > 2:
        caption += " A picture of two keys shows the best setting of the others."
    return PictureGroup(f"{ranking.goal.metric} against the swept keys", caption, pictures)


def _curves(ranking: Ranking, lines: list[setting_plots.Line]) -> PictureGroup:
    names = setting_plots.curve_names(ranking, lines)
    pictures = {"Learning curves": setting_plots.draw_curves(ranking, lines, names)} if names else {}
    caption = "Each line is a setting, averaged over its seeds. The legend is in the order of the ranking."
    if ranking.stopped:
        caption += " A cross marks where one was stopped early."
    return PictureGroup("Learning curves", caption, pictures)


def _depths(ranking: Ranking, lines: list[setting_plots.Line]) -> PictureGroup:
    title = "Learning rate against depth"
    has_levels = any(map(setting_plots.has_levels, lines))
    pictures = {title: setting_plots.draw_depths(ranking, lines)} if has_levels else {}
    return PictureGroup(title, "What each setting planned for most of a level's weights.", pictures)


def _layers(lines: list[setting_plots.Line]) -> PictureGroup:
    title = "What the layers did"
    for line in lines:  # the best setting that recorded any
        job = line.setting.measured_jobs[0]
        rows = list(files.read_rows(job.folder / files.LAYERS))
        pictures = {
            description: tuning_plots.draw_layers(rows, measure, line.plan)
            for measure, description in tuning_plots.MEASURES.items()
            if tuning_plots.has_measure(rows, measure)
        }
        if pictures:
            caption = (
                f"In the job {job.folder.resolve().name}. A layer whose updates are far smaller than the others' is "
                "frozen in effect. Gradients are measured before clipping. Pale blue means no update, or no gradient."
            )
            return PictureGroup(title, caption, pictures)
    return PictureGroup(title, "", {})
