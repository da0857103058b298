//! `ferrib devices`: each adapter, and what stands in the way of using it.

use ferrib_hca::vfio::Function;
use serde_json::json;

use super::bind::users;
use crate::common::{Context, Result};

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_: Args, context: &Context) -> Result {
    let (texts, objects): (Vec<_>, Vec<_>) = Function::adapters().iter().map(describe).unzip();
    let text = match texts.is_empty() {
        true => "no ConnectX adapter is on this machine; `ferrib fabric` runs software ones".into(),
        false => texts.join("\n"),
    };
    context.report(text, &json!({ "devices": objects }))
}

fn describe(function: &Function) -> (String, serde_json::Value) {
    let address = function.address();
    let model = function.model();
    let driver = function.driver();
    let group = function.group().ok();
    let obstacles = Vec::from_iter(function.obstacles().iter().map(ToString::to_string));
    let users = users::of(function);
    let mut text = format!(
        "{address}  {model}  driver {}  IOMMU group {}  {}",
        driver.as_deref().unwrap_or("none"),
        group.map_or("none".into(), |group| group.to_string()),
        if obstacles.is_empty() { "usable" } else { "not usable" },
    );
    text.extend(obstacles.iter().chain(&users).map(|line| format!("\n    {line}")));
    let object = json!({
        "address": address.to_string(),
        "model": model,
        "driver": driver,
        "iommu_group": group,
        "obstacles": obstacles,
        "users": users,
    });
    (text, object)
}
