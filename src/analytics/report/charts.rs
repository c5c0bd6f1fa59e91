//! Inline SVG charts.

use maud::{Markup, html};

use crate::common::number_format::format_count;

const PLOT_SIZE: Size = Size { width: 400.0, height: 170.0 };
const SPARKLINE_SIZE: Size = Size { width: 96.0, height: 16.0 };
const LEFT_MARGIN: f64 = 64.0;
const RIGHT_MARGIN: f64 = 6.0;
const TOP_MARGIN: f64 = 10.0;
const BOTTOM_MARGIN: f64 = 28.0;
/// The distance from a grid line down to the baseline of its label.
const Y_LABEL_OFFSET: f64 = 4.0;
const X_LABEL_BASELINE: f64 = PLOT_SIZE.height + 20.0;
/// The width of a bar, as a share of the distance between bars.
const BAR_WIDTH_RATIO: f64 = 0.85;

#[derive(Clone, Copy)]
struct Size {
    width: f64,
    height: f64,
}

/// Both coordinates are from 0 to 1, with the origin at the bottom left.
#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

impl Point {
    fn format_x(self, size: Size) -> String {
        format_coordinate(self.x * size.width)
    }

    fn format_y(self, size: Size) -> String {
        format_coordinate((1.0 - self.y) * size.height)
    }
}

pub struct Bar {
    pub label: String,
    pub value: u64,
}

/// The labels at the two ends of the horizontal axis.
pub struct AxisLabels<'a> {
    pub first: &'a str,
    pub last: &'a str,
}

fn format_coordinate(coordinate: f64) -> String {
    format!("{coordinate:.1}")
}

fn render_polyline(points: impl Iterator<Item = Point>, size: Size) -> Markup {
    let coordinates: String =
        points.map(|point| format!("{},{} ", point.format_x(size), point.format_y(size))).collect();
    html! { polyline points=(coordinates) {} }
}

/// `y_labels` are for the bottom, the middle and the top of the plot.
fn render_chart(title: &str, x_labels: AxisLabels, y_labels: [String; 3], content: Markup) -> Markup {
    let width = LEFT_MARGIN + PLOT_SIZE.width + RIGHT_MARGIN;
    let height = TOP_MARGIN + PLOT_SIZE.height + BOTTOM_MARGIN;
    let view_box = format!("-{LEFT_MARGIN} -{TOP_MARGIN} {width} {height}");
    let grid_positions = [PLOT_SIZE.height, PLOT_SIZE.height / 2.0, 0.0];
    html! {
        svg class="chart" role="img" aria-label=(title) viewBox=(view_box) {
            @for (y, label) in grid_positions.into_iter().zip(y_labels) {
                line x2=(PLOT_SIZE.width) y1=(y) y2=(y) {}
                text x="-6" y=(y + Y_LABEL_OFFSET) text-anchor="end" { (label) }
            }
            (content)
            text y=(X_LABEL_BASELINE) { (x_labels.first) }
            text x=(PLOT_SIZE.width) y=(X_LABEL_BASELINE) text-anchor="end" { (x_labels.last) }
        }
    }
}

/// Plots a curve on a percentage axis, with a circle at `marker`.
pub fn render_line_chart(title: &str, x_labels: AxisLabels, points: &[Point], marker: Point) -> Markup {
    let content = html! {
        (render_polyline(points.iter().copied(), PLOT_SIZE))
        circle r="5" cx=(marker.format_x(PLOT_SIZE)) cy=(marker.format_y(PLOT_SIZE)) {}
    };
    render_chart(title, x_labels, ["0%", "50%", "100%"].map(String::from), content)
}

/// Renders nothing if `bars` is empty.
pub fn render_bar_chart(title: &str, bars: &[Bar], unit: &str) -> Markup {
    let (Some(first_bar), Some(last_bar)) = (bars.first(), bars.last()) else { return html! {} };
    let axis_maximum = compute_axis_maximum(bars);
    let spacing = PLOT_SIZE.width / bars.len() as f64;
    let content = html! {
        @for (index, bar) in bars.iter().enumerate() {
            @let height = bar.value as f64 / axis_maximum as f64 * PLOT_SIZE.height;
            rect
                x=(format_coordinate(index as f64 * spacing))
                y=(format_coordinate(PLOT_SIZE.height - height))
                width=(format_coordinate(spacing * BAR_WIDTH_RATIO))
                height=(format_coordinate(height))
            {
                title { (bar.label) ": " (bar.value) (unit) }
            }
        }
    };
    let y_labels = [0, axis_maximum / 2, axis_maximum].map(|value| format!("{}{unit}", format_count(value)));
    render_chart(title, AxisLabels { first: &first_bar.label, last: &last_bar.label }, y_labels, content)
}

/// Rounds the largest value up to two significant digits, of which the second is even, so that its half is round too.
fn compute_axis_maximum(bars: &[Bar]) -> u64 {
    let max_value = bars.iter().map(|bar| bar.value).fold(2, u64::max);
    max_value.next_multiple_of(2 * 10u64.pow(max_value.ilog10().saturating_sub(1)))
}

pub fn render_sparkline(values: &[f32]) -> Markup {
    let max_value = values.iter().copied().fold(1.0, f32::max);
    let interval_count = (values.len().max(2) - 1) as f64;
    let points = values
        .iter()
        .enumerate()
        .map(|(index, value)| Point { x: index as f64 / interval_count, y: f64::from(value / max_value) });
    html! {
        svg class="spark" aria-hidden="true" viewBox="-1 -2 98 20" { (render_polyline(points, SPARKLINE_SIZE)) }
    }
}
