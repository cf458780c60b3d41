//! Renders a capacity plan as a self-contained HTML page.

use maud::{Html, html};

use super::CapacityPlan;
use crate::Estimate;
use crate::report::plot::{self, BarScale, ChartAxis, ChartBar, ChartLine};
use crate::report::{format_number, render_page_template};

const LOAD_STEP_COUNT: u32 = 120;

fn build_linear_axis(title: &'static str) -> ChartAxis {
    ChartAxis { title, is_logarithmic: false, format: plot::format_si }
}

impl CapacityPlan<'_> {
    fn render_utilization_chart(&self) -> anyhow::Result<String> {
        let build_bar = |utilization: f64, max_ingress: f64| ChartBar {
            series_index: if utilization > self.sizer.get_max_utilization() * 1.000_001 {
                3
            } else {
                0
            },
            estimate: Estimate::new(utilization * 100.0, &[]),
            label: format!(
                "{}% (allows {} MB/s)",
                format_number(utilization * 100.0),
                format_number(max_ingress / 1e6)
            ),
        };
        let bars: Vec<_> = self
            .iter_utilizations()
            .map(|(resource, utilization, max_ingress)| {
                (resource.name().to_string(), vec![build_bar(utilization, max_ingress)])
            })
            .collect();
        let title = format!(
            "Utilization at the peak (maximum {:.0}%)",
            self.sizer.get_max_utilization() * 100.0
        );
        plot::render_bar_chart(&title, "% of each limit", &bars, BarScale::Percent)
    }

    fn render_node_count_chart(&self) -> anyhow::Result<Option<String>> {
        let (_, max_ingress) = self.ingress_limits[0];
        let ingress_axis_max = self.peak_ingress.max(max_ingress) * 3.0;
        let build_line = |series_index, series_name: &str, scenario_index| {
            let ingress_rates = (1..=LOAD_STEP_COUNT).map(|step_index| {
                ingress_axis_max * f64::from(step_index) / f64::from(LOAD_STEP_COUNT)
            });
            let points = ingress_rates.map_while(|ingress| {
                Some((
                    ingress / 1e6,
                    super::sizing::ClusterSizer { scenario_index, ..self.sizer }
                        .find_required_node_count(ingress)?
                        .into(),
                ))
            });
            ChartLine { series_index, name: series_name.into(), points: points.collect() }
        };
        let mut lines = vec![build_line(2, "Slower host", 0), build_line(0, "Expected", 1)];
        if lines[0].points == lines[1].points {
            lines.remove(0);
        }
        lines.push(ChartLine {
            series_index: 1,
            name: "This plan".into(),
            points: vec![(self.peak_ingress / 1e6, self.node_count.into())],
        });
        plot::render_line_chart(
            "Nodes against load",
            build_linear_axis("Peak ingress, MB/s"),
            build_linear_axis("Nodes"),
            lines,
        )
    }

    fn render_latency_chart(&self) -> anyhow::Result<Option<String>> {
        let points = self
            .sizer
            .build_latency_curve()
            .into_iter()
            .map(|(utilization, latency_s)| (utilization * 100.0, latency_s * 1e3))
            .collect();
        let mut latency_lines =
            vec![ChartLine { series_index: 0, name: "Predicted".into(), points }];
        latency_lines.extend(self.sizer.input.latency.map(|target| {
            ChartLine {
                series_index: 3,
                name: target.to_string(),
                points: [0.0, 100.0]
                    .map(|utilization| (utilization, target.max_latency.as_secs_f64() * 1e3))
                    .into(),
            }
        }));
        plot::render_line_chart(
            "Latency against load",
            build_linear_axis("CPU utilization, %"),
            ChartAxis { is_logarithmic: true, ..build_linear_axis("ms") },
            latency_lines,
        )
    }

    fn render_charts(&self) -> anyhow::Result<Vec<String>> {
        if self.iter_utilizations().next().is_none() {
            return Ok(Vec::new());
        }
        let charts = [
            Some(self.render_utilization_chart()?),
            self.render_node_count_chart()?,
            self.render_latency_chart()?,
        ];
        Ok(charts.into_iter().flatten().collect())
    }

    /// Renders the plan as an HTML page with no external resources.
    pub fn render_html(&self) -> anyhow::Result<String> {
        let charts = self.render_charts()?;
        let model = self.sizer.model;
        let body = html! {
            p { strong { (self.format_summary()) } }
            @for reason in &self.infeasibility_reasons { p.warning { (reason) } }
            (self.build_table().to_html())
            @for warning in self.collect_warnings() { p.note { (warning) } }
            // plotters has already escaped the text in each SVG.
            @for chart in charts { figure { (Html::from_already_escaped(chart)) } }
            h2 { "Cost model of " (model.broker) }
            p.note { (model.host) }
            (model.build_table().to_html())
        };
        Ok(render_page_template("Capacity plan", body).into_string())
    }
}
