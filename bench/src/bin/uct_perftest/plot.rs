//! `--plot`: latency and bandwidth by size, as SVG.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use ucp::Size;
use ucs::{OsContext, Result};

use crate::survey::Row;

const WIDTH: u32 = 1100;
const CHART_HEIGHT: u32 = 440;
const MARGIN: u32 = 20;
const LEGEND_ROW: u32 = 22;
/// The room for a series' mark in the legend, and a generous guess at a character's width.
const MARK_WIDTH: u32 = 40;
const CHARACTER_WIDTH: u32 = 9;
const FONT: (&str, u32) = ("sans-serif", 16);
/// Okabe and Ito's, which the colour-blind can tell apart, without the yellow.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// Fails now, and not after the measuring, if `path` cannot be written. It changes no file.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    match OpenOptions::new().write(true).create_new(true).open(path) {
        Ok(_) => std::fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            OpenOptions::new().write(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    }
    .doing(format_args!("--plot: writing {}", path.display()))
}

fn line_style(series: usize) -> ShapeStyle {
    COLOURS[series % COLOURS.len()].stroke_width(2)
}

/// Marks a point. The shape changes when the colours have run out.
fn mark(area: &Area<'_>, series: usize, (x, y): (i32, i32)) -> Drawn {
    let style = line_style(series).filled();
    match series / COLOURS.len() % 3 {
        0 => area.draw(&Circle::new((x, y), 3, style)),
        1 => area.draw(&TriangleMarker::new((x, y), 6, style)),
        _ => area.draw(&Rectangle::new([(x - 4, y - 4), (x + 4, y + 4)], style)),
    }
}

/// From one power of `base` to a higher one, around all the `values`.
fn whole_powers(values: impl Iterator<Item = f64> + Clone, base: f64) -> Range<f64> {
    let powers = values.map(|value| value.log2() / base.log2());
    let low = powers.clone().reduce(f64::min).unwrap_or(0.0).floor();
    // Rounding would otherwise lose the label at an end.
    0.999 * base.powf(low)..1.001 * base.powf(powers.fold(low + 1.0, f64::max).ceil())
}

fn draw_chart(
    root: &Area<'_>,
    area: &Area<'_>,
    (title, unit): (&str, &str),
    series: &[Vec<Row>],
    figure: fn(&Row) -> f64,
) -> Drawn {
    let points = |rows: &Vec<Row>| {
        let points = rows.iter().map(|row| (row.size as f64, figure(row)));
        // A logarithmic axis has no zero.
        let mut points: Vec<_> = points.filter(|&(x, y)| x > 0.0 && y.is_normal()).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        points
    };
    let lines: Vec<_> = series.iter().map(points).collect();
    let sizes = whole_powers(lines.iter().flatten().map(|point| point.0), 2.0);
    let figures = whole_powers(lines.iter().flatten().map(|point| point.1), 10.0);
    // Asked for more, it labels sizes that are not whole.
    let size_labels = ((sizes.end / sizes.start).log2() as usize + 1).min(8);
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT.0, 22))
        .margin(MARGIN)
        .x_label_area_size(45)
        .y_label_area_size(75)
        .build_cartesian_2d(sizes.log_scale().base(2.0), figures.log_scale())?;
    chart
        .configure_mesh()
        .x_labels(size_labels)
        .max_light_lines(0)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .label_style(FONT)
        .x_desc("Message size (bytes)")
        .y_desc(unit)
        .x_label_formatter(&|size| Size(size.round() as usize).to_string())
        .y_label_formatter(&|&figure| (figure as f32).to_string())
        .draw()?;
    for (index, line) in lines.iter().enumerate() {
        chart.draw_series([PathElement::new(line.clone(), line_style(index))])?;
        line.iter().try_for_each(|point| mark(root, index, chart.backend_coord(point)))?;
    }
    Ok(())
}

/// The backend escapes markup, but passes on the characters that XML cannot hold.
fn plain_text(name: &str) -> String {
    name.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

fn draw(svg: &mut String, series: &[Vec<Row>]) -> Drawn {
    let names: Vec<_> = series.iter().map(|rows| plain_text(rows[0].series.text())).collect();
    // Characters of three bytes and more are mostly twice as wide.
    let cells = |name: &String| name.chars().map(|c| c.len_utf8().div_ceil(2) as u32).sum::<u32>();
    let longest = names.iter().map(cells).max().unwrap_or(0);
    let column = MARK_WIDTH + longest * CHARACTER_WIDTH + MARGIN;
    let columns = ((WIDTH - 2 * MARGIN) / column).max(1);
    let height = CHART_HEIGHT + (names.len() as u32).div_ceil(columns) * LEGEND_ROW + MARGIN;
    let root =
        SVGBackend::with_string(svg, (WIDTH.max(column + MARGIN), height)).into_drawing_area();
    root.fill(&WHITE)?;

    let charts = root.clone().shrink((0, 0), (WIDTH, CHART_HEIGHT)).split_evenly((1, 2));
    let is_latency = series.iter().flatten().all(|row| row.latency_test.measures_latency());
    let title = if is_latency { "Latency" } else { "Latency, or time for each operation" };
    draw_chart(&root, &charts[0], (title, "µs"), series, |row| row.latency_us)?;
    draw_chart(&root, &charts[1], ("Bandwidth", "MiB/s"), series, |row| row.bandwidth_mib_s)?;

    let font = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center));
    for (index, name) in names.iter().enumerate() {
        let x = (MARGIN + index as u32 % columns * column) as i32;
        let y = (CHART_HEIGHT + index as u32 / columns * LEGEND_ROW + LEGEND_ROW / 2) as i32;
        root.draw(&PathElement::new([(x, y), (x + 30, y)], line_style(index)))?;
        mark(&root, index, (x + 15, y))?;
        root.draw_text(name, &font, (x + MARK_WIDTH as i32, y))?;
    }
    root.present()
}

/// Draws a line in each chart for each of `series`, none of which is empty.
pub(crate) fn write(path: &Path, series: &[Vec<Row>]) -> Result<()> {
    let mut svg = String::new();
    draw(&mut svg, series).map_err(std::io::Error::other).doing("drawing the plot")?;
    std::fs::write(path, svg).doing(format_args!("--plot: writing {}", path.display()))
}
