//! Latency against size, as an SVG file.

use plotters::prelude::*;

use crate::support::Result;

const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];

/// Each curve has a name, and for each size the median in nanoseconds.
pub fn draw(path: &str, curves: &[(&str, Vec<(usize, u64)>)]) -> Result {
    let points = || curves.iter().flat_map(|(_, points)| points);
    let sizes: Vec<f64> = points().map(|(size, _)| *size as f64).collect();
    let slowest = points().map(|(_, time)| *time).max().unwrap_or(1) as f64 / 1e3;
    let largest = sizes.iter().copied().fold(1.0, f64::max);

    let area = SVGBackend::new(path, (720, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(24)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(
            (8.0..largest).log_scale().base(8.0),
            (0.1..1.5 * slowest).log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc("message size in bytes")
        .y_desc("median latency in µs")
        .x_label_formatter(&|size| format!("{size:.0}"))
        .y_label_formatter(&|time| format!("{time}"))
        .draw()?;
    for ((name, points), colour) in curves.iter().zip(COLOURS) {
        let (style, line) =
            (colour.stroke_width(2), points.iter().map(|&(x, y)| (x as f64, y as f64 / 1e3)));
        let series = chart.draw_series(LineSeries::new(line, style))?;
        series.label(*name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
