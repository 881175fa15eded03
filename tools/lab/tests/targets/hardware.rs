//! The H100 preset, against the measurements that `docs/hardware.md` quotes.

use genz_lab::Scenario;

#[test]
fn the_h100_preset_is_as_near_to_its_measurements_as_the_manual_says() {
    let page = include_str!("../../../../docs/hardware.md");
    let rows =
        page.lines().skip_while(|line| !line.contains("2 GPUs, `ring`")).skip(2).take_while(|row| !row.is_empty());
    let mut errors = Vec::new();
    for row in rows {
        let cells = Vec::from_iter(row.trim_matches('|').split('|').map(str::trim));
        let count = genz_fabric::units::parse_size(cells[0]).unwrap() / 4;
        for (cell, (ranks, algorithm)) in cells[1..].iter().zip([(2, "ring"), (2, "nvls"), (4, "ring"), (4, "nvls")]) {
            let (measured, stated) = cell.trim_end_matches("%)").split_once(" (").unwrap();
            let mut scenario = Scenario::from_toml(genz_scenario::hardware::file("h100-nvswitch").unwrap()).unwrap();
            (scenario.ranks, scenario.workloads[0].count) = (Some(ranks), count);
            scenario.set("algorithm", algorithm).and_then(|()| scenario.set("model", "flow")).unwrap();
            let us = genz_lab::run(&scenario).unwrap().time_ns as f64 / 1000.0;
            let error = 100.0 * (us / measured.replace(',', "").parse::<f64>().unwrap() - 1.0);
            assert!((error - stated.replace('−', "-").parse::<f64>().unwrap()).abs() < 0.6, "{row}: {error}");
            errors.push(error.abs());
        }
    }
    assert_eq!(errors.len(), 24);
    assert!(errors.iter().sum::<f64>() / 24.0 <= 5.0 && errors.iter().all(|&error| error <= 12.0));
}
