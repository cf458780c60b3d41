//! Renders SVG bar charts with error bars, and SVG line charts.

use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use uringlog_config::sanitize_text;

use crate::{Estimate, Spread};

const CHART_WIDTH_PIXELS: u32 = 880;
const FONT_FAMILY: &str = "sans-serif";
/// A colour-blind-safe palette.
const SERIES_COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(0, 0, 0),
    RGBColor(204, 121, 167),
];
/// The lowest series index that is drawn as separate points instead of a line.
pub(super) const FIRST_POINT_SERIES_INDEX: usize = 4;
const LEGEND_COLUMN_COUNT: i32 = 4;
const GRID_COLOUR: RGBColor = RGBColor(228, 228, 228);
const BAR_HEIGHT_PIXELS: u32 = 18;

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A bar of a bar chart. `series_index` indexes `SERIES_COLOURS`.
pub(crate) struct ChartBar {
    pub(crate) series_index: usize,
    pub(crate) estimate: Estimate,
    /// The text after the bar, which includes its value.
    pub(crate) label: String,
}

pub(crate) struct ChartLine {
    pub(crate) series_index: usize,
    pub(crate) name: String,
    pub(crate) points: Vec<(f64, f64)>,
}

pub(crate) struct ChartAxis {
    pub(crate) title: &'static str,
    pub(crate) is_logarithmic: bool,
    pub(crate) format: fn(&f64) -> String,
}

/// Formats `value` with a k, M or G suffix and at most two decimal places.
pub(crate) fn format_si(value: &f64) -> String {
    let (scale, suffix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(scale, _)| *value >= *scale * 0.9999)
        .unwrap_or((1.0, ""));
    format!("{}{suffix}", (value / scale * 100.0).round() / 100.0)
}

/// Formats `time_us` in µs, ms or s, with at most two decimal places.
pub(super) fn format_time_tick(time_us: &f64) -> String {
    let (scale, unit) = [(1e6, "s"), (1e3, "ms")]
        .into_iter()
        .find(|(scale, _)| *time_us >= *scale * 0.9999)
        .unwrap_or((1.0, "µs"));
    format!("{} {unit}", format_si(&(time_us / scale)))
}

fn render_svg(
    height_pixels: u32,
    title: &str,
    draw_content: impl FnOnce(&Canvas<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<String> {
    let mut svg_text = String::new();
    let canvas = SVGBackend::with_string(&mut svg_text, (CHART_WIDTH_PIXELS, height_pixels))
        .into_drawing_area();
    canvas.fill(&WHITE)?;
    canvas.draw(&Text::new(
        format!("{:.110}", sanitize_text(title)),
        (12, 10),
        (FONT_FAMILY, 19).into_font().style(FontStyle::Bold),
    ))?;
    draw_content(&canvas.margin(34, 4, 4, 16))?;
    canvas.present()?;
    drop(canvas);
    Ok(svg_text)
}

/// The scale of a bar chart's value axis.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BarScale {
    Linear,
    /// A linear scale in microseconds.
    Time,
    /// A linear scale from 0, with a reference line at 100.
    Percent,
    /// A logarithmic scale with its origin at 1, so that a ratio and its reciprocal have bars of
    /// equal length.
    Ratio,
}

impl BarScale {
    fn to_axis_position(self, value: f64) -> f64 {
        if self == Self::Ratio { value.max(1e-3).log2() } else { value }
    }
}

/// Returns the axis positions of the chart's left edge and of the longest error bar's end.
fn compute_bar_extent(bar_groups: &[(String, Vec<ChartBar>)], scale: BarScale) -> (f64, f64) {
    let iter_estimates = || {
        bar_groups
            .iter()
            .flat_map(|(_, bars)| bars)
            .map(|bar| bar.estimate)
            .filter(|estimate| estimate.value.is_finite())
    };
    let axis_min = if scale == BarScale::Ratio {
        iter_estimates().map(|estimate| scale.to_axis_position(estimate.value)).fold(-0.5, f64::min)
            - 0.5
    } else {
        0.0
    };
    let max_position = iter_estimates()
        .map(|estimate| scale.to_axis_position(estimate.value))
        .fold([1e-9, 1e-9, 100.0, 2.0][scale as usize], f64::max);
    // Error bars are clipped at 1.4 times `max_position`, so that they do not compress the bars.
    let whisker_max = iter_estimates()
        .filter_map(|estimate| estimate.compute_spread().map(Spread::bounds))
        .map(|[_, high]| scale.to_axis_position(high))
        .fold(max_position, f64::max)
        .min(max_position * 1.4);
    (axis_min, whisker_max)
}

/// Renders `bar_groups` as an SVG chart of labelled horizontal bars, on the axis scale `scale`.
pub(crate) fn render_bar_chart(
    title: &str,
    unit: &str,
    bar_groups: &[(String, Vec<ChartBar>)],
    scale: BarScale,
) -> anyhow::Result<String> {
    let row_count = bar_groups.iter().map(|(_, bars)| bars.len() as f64 + 1.5).sum::<f64>();
    let (axis_min, whisker_max) = compute_bar_extent(bar_groups, scale);
    let reference_line = [None, None, Some(100.0), Some(0.0)][scale as usize];
    let format_tick = |position: &f64| match scale {
        BarScale::Ratio => format!("{}×", format_si(&position.exp2())),
        BarScale::Time => format_time_tick(position),
        BarScale::Linear | BarScale::Percent => format_si(position),
    };
    render_svg(row_count as u32 * BAR_HEIGHT_PIXELS + 100, title, |canvas| {
        let axis_max = whisker_max * if scale == BarScale::Ratio { 1.6 } else { 1.3 };
        let mut chart = ChartBuilder::on(canvas)
            .margin_left(18)
            .x_label_area_size(44)
            .build_cartesian_2d(axis_min..axis_max, -row_count..0.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh()
            .disable_y_axis()
            .bold_line_style(GRID_COLOUR)
            .light_line_style(TRANSPARENT);
        mesh.x_desc(unit).x_label_formatter(&format_tick).label_style((FONT_FAMILY, 15)).draw()?;
        let plotting_area = chart.plotting_area();
        let mut row_top = 0.0;
        let text_style = TextStyle::from((FONT_FAMILY, 15)).pos(Pos::new(HPos::Left, VPos::Center));
        for (label, bars) in bar_groups {
            plotting_area.draw(
                &(EmptyElement::at((axis_min, row_top - 0.8))
                    + Text::new(format!("{:.130}", sanitize_text(label)), (2, 0), &text_style)),
            )?;
            row_top -= 1.4;
            for ChartBar { series_index, estimate, label: bar_label } in
                bars.iter().filter(|bar| bar.estimate.value.is_finite())
            {
                let bar_center = row_top - 0.5;
                let bar_end = scale.to_axis_position(estimate.value);
                plotting_area.draw(&Rectangle::new(
                    [(bar_end.min(0.0), row_top - 0.08), (bar_end.max(0.0), row_top - 0.92)],
                    SERIES_COLOURS[*series_index].filled(),
                ))?;
                let [low, high] = estimate
                    .compute_spread()
                    .map_or([estimate.value; 2], Spread::bounds)
                    .map(|value| scale.to_axis_position(value));
                if low < high {
                    let build_whisker = |position: f64| match position.clamp(axis_min, whisker_max)
                    {
                        clamped_position if clamped_position != position => {
                            vec![(clamped_position, bar_center)]
                        }
                        _ => vec![
                            (position, bar_center),
                            (position, bar_center + 0.25),
                            (position, bar_center - 0.25),
                            (position, bar_center),
                        ],
                    };
                    plotting_area.draw(&PathElement::new(
                        [build_whisker(low), build_whisker(high)].concat(),
                        BLACK,
                    ))?;
                }
                let value_label = sanitize_text(bar_label);
                plotting_area.draw(
                    &(EmptyElement::at((high.clamp(0.0, whisker_max), bar_center))
                        + Text::new(value_label, (6, 0), &text_style)),
                )?;
                if let Some(reference_line) = reference_line {
                    plotting_area.draw(&PathElement::new(
                        [(reference_line, row_top + 0.05), (reference_line, row_top - 1.05)],
                        BLACK.stroke_width(2),
                    ))?;
                }
                row_top -= 1.0;
            }
            row_top -= 0.1;
        }
        Ok(())
    })
}

/// Renders `lines` as an SVG chart with a legend. Returns `None` if no line has a drawable point.
pub(crate) fn render_line_chart(
    title: &str,
    x_axis: ChartAxis,
    y_axis: ChartAxis,
    mut lines: Vec<ChartLine>,
) -> anyhow::Result<Option<String>> {
    let is_drawable =
        |axis: &ChartAxis, value: f64| value.is_finite() && (value > 0.0 || !axis.is_logarithmic);
    lines.iter_mut().for_each(|line| {
        line.points.retain(|(x, y)| is_drawable(&x_axis, *x) && is_drawable(&y_axis, *y))
    });
    lines.retain(|line| !line.points.is_empty());
    if lines.is_empty() {
        return Ok(None);
    }
    let compute_range = |get_coordinate: fn(&(f64, f64)) -> f64| {
        let iter_values = || lines.iter().flat_map(|line| &line.points).map(get_coordinate);
        (iter_values().fold(f64::MAX, f64::min), iter_values().fold(1e-9, f64::max))
    };
    let (x_min, x_max) = compute_range(|(x, _)| *x);
    let (y_min, y_max) = compute_range(|(_, y)| *y);
    let y_decade_range =
        (10_f64.powf(y_min.log10().floor())..10_f64.powf(y_max.log10().floor() + 1.0)).log_scale();
    let chart = render_svg(340, title, |canvas| {
        let (legend, canvas) = canvas
            .split_vertically(4 + 20 * (lines.len() as u32).div_ceil(LEGEND_COLUMN_COUNT as u32));
        for (index, line) in (0..).zip(&lines) {
            let legend_key = EmptyElement::at((
                80 + 190 * (index % LEGEND_COLUMN_COUNT),
                10 + 20 * (index / LEGEND_COLUMN_COUNT),
            )) + PathElement::new(
                [(0, 0), (20, 0)],
                SERIES_COLOURS[line.series_index].stroke_width(3),
            );
            legend.draw(
                &(legend_key
                    + Text::new(
                        sanitize_text(&line.name),
                        (26, 0),
                        TextStyle::from((FONT_FAMILY, 15)).pos(Pos::new(HPos::Left, VPos::Center)),
                    )),
            )?;
        }
        match (x_axis.is_logarithmic, y_axis.is_logarithmic) {
            (true, _) => draw_lines(
                &canvas,
                (x_min..x_max * 1.01).log_scale(),
                y_decade_range,
                &x_axis,
                &y_axis,
                &lines,
            ),
            (false, true) => {
                draw_lines(&canvas, 0.0..x_max * 1.02, y_decade_range, &x_axis, &y_axis, &lines)
            }
            (false, false) => {
                draw_lines(&canvas, 0.0..x_max * 1.02, 0.0..y_max * 1.1, &x_axis, &y_axis, &lines)
            }
        }
    });
    chart.map(Some)
}

fn draw_lines<X, Y>(
    canvas: &Canvas<'_>,
    x_range: X,
    y_range: Y,
    x_axis: &ChartAxis,
    y_axis: &ChartAxis,
    lines: &[ChartLine],
) -> anyhow::Result<()>
where
    X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut chart = ChartBuilder::on(canvas)
        .margin_top(6)
        .margin_right(16)
        .x_label_area_size(44)
        .y_label_area_size(70)
        .build_cartesian_2d(x_range, y_range)?;
    let mut mesh = chart.configure_mesh();
    mesh.bold_line_style(GRID_COLOUR)
        .light_line_style(TRANSPARENT)
        .label_style((FONT_FAMILY, 15))
        .x_labels(8)
        .y_labels(7);
    mesh.x_desc(x_axis.title)
        .y_desc(y_axis.title)
        .x_label_formatter(&x_axis.format)
        .y_label_formatter(&y_axis.format)
        .draw()?;
    for line in lines {
        let style = SERIES_COLOURS[line.series_index].stroke_width(2).filled();
        if line.series_index >= FIRST_POINT_SERIES_INDEX {
            chart.draw_series(
                line.points.iter().map(|point| TriangleMarker::new(*point, 5, style)),
            )?;
            continue;
        }
        chart.draw_series(
            LineSeries::new(line.points.iter().copied(), style)
                .point_size(if line.points.len() < 30 { 3 } else { 0 }),
        )?;
    }
    Ok(())
}
