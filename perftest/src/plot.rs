//! Latency and bandwidth against size, as SVG.

use std::path::Path;

use plotters::{coord::Shift, prelude::*};
use ucs::{Error, Result, Status};

pub use crate::numbers::brief;

/// Colours that stay apart for readers who confuse red and green.
const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(90, 90, 90),
    RGBColor(204, 121, 167),
];

/// One chart, with logarithmic axes.
#[derive(Clone, Debug, Default)]
pub struct Panel {
    title: String,
    unit: String,
    lines: Vec<(String, Vec<(usize, f64)>)>,
}

impl Panel {
    /// An empty chart, whose values are in `unit`.
    pub fn new(title: impl Into<String>, unit: impl Into<String>) -> Self {
        Self { title: title.into(), unit: unit.into(), lines: Vec::new() }
    }

    /// Adds a point to the line called `name`. Size 0 is drawn one step left of size 1.
    pub fn add(&mut self, name: &str, size: usize, value: f64) {
        if !(value > 0.0 && value.is_finite()) {
            return;
        }
        match self.lines.iter_mut().find(|(line, _)| line == name) {
            Some((_, points)) => points.push((size, value)),
            None => self.lines.push((name.into(), vec![(size, value)])),
        }
    }

    fn draw(
        &self,
        area: &DrawingArea<SVGBackend<'_>, Shift>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let place = |&(size, value): &(usize, f64)| ((size as f64).max(0.5).log2(), value);
        let all = || self.lines.iter().flat_map(|(_, points)| points).map(place);
        let bounds = |pick: fn((f64, f64)) -> f64| {
            all()
                .map(pick)
                .fold((f64::MAX, f64::MIN), |(low, high), it| (low.min(it), high.max(it)))
        };
        let ((left, right), (low, high)) = (bounds(|it| it.0), bounds(|it| it.1));
        let (low, high) = (low / 1.5, high * 1.5);
        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, ("sans-serif", 20))
            .margin(14)
            .x_label_area_size(42)
            .y_label_area_size(66)
            .build_cartesian_2d(
                left - 0.5..right + 0.5,
                (low..high).log_scale().with_key_points(marks(low, high)),
            )?;
        let size = |&power: &f64| match power.fract() == 0.0 {
            true => brief(power.exp2() as usize),
            false => String::new(),
        };
        (chart.configure_mesh().max_light_lines(0).x_labels(14).label_style(("sans-serif", 14)))
            .x_label_formatter(&size)
            .y_label_formatter(&|value| (*value as f32).to_string())
            .x_desc("message size (bytes)")
            .y_desc(&self.unit)
            .draw()?;
        for ((name, points), colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
            let mut points: Vec<_> = points.iter().map(place).collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            let style = colour.filled().stroke_width(2);
            (chart.draw_series(LineSeries::new(points, style).point_size(3))?.label(name))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        (chart.configure_series_labels().position(SeriesLabelPosition::LowerRight))
            .label_font(("sans-serif", 14))
            .background_style(WHITE.mix(0.85))
            .draw()?;
        Ok(())
    }
}

/// The round values to label between `low` and `high`: more to a decade when there are few decades.
fn marks(low: f64, high: f64) -> Vec<f64> {
    let steps: &[f64] = if high / low < 1e4 { &[1.0, 2.0, 5.0] } else { &[1.0, 3.0] };
    let decades = (low.log10().floor() as i32..=high.log10() as i32).map(|it| 10_f64.powi(it));
    let all = decades.flat_map(|decade| steps.iter().map(move |step| step * decade));
    all.filter(|mark| (low..=high).contains(mark)).collect()
}

/// Writes the panels that have points, side by side. With none it writes nothing.
pub fn write(path: &Path, panels: &[Panel]) -> Result<()> {
    let panels: Vec<_> = panels.iter().filter(|panel| !panel.lines.is_empty()).collect();
    if panels.is_empty() {
        return Ok(());
    }
    let mut svg = String::new();
    let mut draw = || -> Result<(), Box<dyn std::error::Error>> {
        let size = (600 * panels.len() as u32, 440);
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        for (panel, area) in panels.iter().zip(root.split_evenly((1, panels.len()))) {
            panel.draw(&area)?;
        }
        Ok(root.present()?)
    };
    draw().map_err(|error| Error::new(Status::Io, format!("cannot draw the plot: {error}")))?;
    // These only repeat SVG's defaults.
    let svg = svg.replace(r#" opacity="1""#, "").replace(r#" stroke="none" stroke-width="2""#, "");
    std::fs::write(path, svg).map_err(|it| Error::os(format_args!("write {}", path.display()), it))
}
