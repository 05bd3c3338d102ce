//! Distances on invented machines, and binding on this one.

use std::path::{Path, PathBuf};

use ucs::topology::{CpuSet, Distance, Topology};

const NEAR: &str = "pci0000:00/0000:00:01.0/0000:01:00.0";
const SAME_BRIDGE: &str = "pci0000:00/0000:00:02.0/0000:02:00.0";
const SWITCHED: &str = "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0";
const SAME_SWITCH: &str = "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:08.0/0000:14:00.0";
const FAR: &str = "pci0000:80/0000:80:01.0/0000:81:00.0";

fn cpus(list: &str) -> CpuSet {
    CpuSet::parse(list).unwrap()
}

/// Two packages: one with nodes 0 and 1, and one with node 4. Node 5 is memory beside node 4.
struct Machine(PathBuf);

impl Machine {
    fn new(name: &str) -> Self {
        let name = format!("sysfs-{name}-{}", std::process::id());
        let machine = Self(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name));
        for (node, list, distances) in [
            (0, "0-1", "10 12 32 40"),
            (1, "2-3", "12 10 32 40"),
            (4, "4-7", "32 32 10 14"),
            (5, "", "40 40 14 10"),
        ] {
            machine.write(&format!("system/node/node{node}/cpulist"), list);
            machine.write(&format!("system/node/node{node}/distance"), distances);
        }
        for cpu in 0..8 {
            let file = |name| format!("system/cpu/cpu{cpu}/topology/{name}");
            machine.write(&file("package_cpus_list"), if cpu < 4 { "0-3" } else { "4-7" });
            machine.write(&file("thread_siblings_list"), &format!("{}-{}", cpu & !1, cpu | 1));
        }
        for (device, node) in
            [(NEAR, 0), (SAME_BRIDGE, 0), (SWITCHED, 0), (SAME_SWITCH, 0), (FAR, 4)]
        {
            machine.write(&format!("{device}/numa_node"), &node.to_string());
        }
        machine
    }

    fn path(&self, device: &str) -> PathBuf {
        self.0.join("devices").join(device)
    }

    fn write(&self, file: &str, text: &str) {
        std::fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        std::fs::write(self.path(file), format!("{text}\n")).unwrap();
    }

    fn seen_from(&self, list: &str) -> Topology {
        Topology::from_sysfs(&self.0).seen_from(cpus(list))
    }

    fn distance(&self, list: &str, device: &str) -> (f64, f64) {
        let distance = self.seen_from(list).distance(&self.path(device));
        (distance.latency_ns, distance.max_bandwidth)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

#[test]
fn cpu_lists_read_back() {
    for list in ["", "3", "0-1", "0-3,8,10-2047"] {
        assert_eq!(cpus(list).to_string(), list);
    }
    for bad in ["x", "3-1", "1,,2", "-1", "0-4000000000"] {
        assert_eq!(CpuSet::parse(bad), None, "{bad}");
    }
}

#[test]
fn packages_and_cores_are_listed_once() {
    let machine = Machine::new("cores");
    assert_eq!(machine.seen_from("0").packages(), ["0-3", "4-7"].map(cpus));
    assert_eq!(machine.seen_from("0").cores(), ["0-1", "2-3", "4-5", "6-7"].map(cpus));
}

#[test]
fn distance_grows_with_switches_nodes_and_packages() {
    let machine = Machine::new("distance");
    assert_eq!(machine.distance("0-1", NEAR), (0.0, f64::INFINITY));
    assert_eq!(machine.distance("0-1", SWITCHED), (100.0, f64::INFINITY));
    assert_eq!(machine.distance("2", NEAR), (20.0, f64::INFINITY));
    assert_eq!(machine.distance("0-3", FAR), (220.0, 17.0));
    assert_eq!(machine.distance("0-7", FAR), (110.0, f64::INFINITY));
}

#[test]
fn a_device_is_placed_by_its_pci_function_and_capped_by_its_link() {
    let machine = Machine::new("link");
    let port = format!("{FAR}/infiniband/mlx5_0");
    machine.write(&format!("{port}/node_type"), "1: CA");
    std::os::unix::fs::symlink(machine.path(&port), machine.path("link")).unwrap();
    for (speed, lanes, bandwidth) in [
        ("5.0 GT/s PCIe", "4", 2.0),
        ("32.0 GT/s PCIe", "16", 17.0),
        ("2.5 GT/s PCIe", "1", 17.0),
        ("Unknown", "0", 17.0),
    ] {
        machine.write(&format!("{FAR}/current_link_speed"), speed);
        machine.write(&format!("{FAR}/current_link_width"), lanes);
        assert_eq!(machine.distance("0", "link"), (220.0, bandwidth), "{speed}");
    }
}

#[test]
fn what_has_no_known_place_has_no_distance() {
    let machine = Machine::new("unknown");
    machine.write("virtual/net/lo/mtu", "65536");
    machine.write(&format!("{FAR}/numa_node"), "-1");
    for device in ["virtual/net/lo", "absent", FAR] {
        assert_eq!(machine.distance("0", device), (0.0, f64::INFINITY));
        assert_eq!(machine.seen_from("1-5").cpus_near_device(&machine.path(device)), cpus("1-5"));
    }
    let bare = Topology::from_sysfs(machine.path("absent"));
    assert_eq!(bare.distance(&machine.path(NEAR)), Distance::NONE);
    assert!(bare.packages().is_empty());
}

#[test]
fn two_devices_are_nearest_on_one_switch_and_furthest_on_two_nodes() {
    let machine = Machine::new("peers");
    let between = |one, other| {
        let (host, one, other) = (machine.seen_from("0"), machine.path(one), machine.path(other));
        let distance = host.distance_between(&one, &other);
        assert_eq!(distance, host.distance_between(&other, &one));
        (distance.latency_ns, distance.max_bandwidth)
    };
    assert_eq!(between(NEAR, NEAR), (0.0, f64::INFINITY));
    assert_eq!(between(SWITCHED, SAME_SWITCH), (100.0, f64::INFINITY));
    assert_eq!(between(NEAR, SAME_BRIDGE), (300.0, 3.5));
    assert_eq!(between(NEAR, SWITCHED), (700.0, 3.5));
    assert_eq!(between(NEAR, FAR), (820.0, 0.25));
}

#[test]
fn near_cpus_are_the_nearest_of_those_allowed() {
    let machine = Machine::new("near");
    let near = |list, device| machine.seen_from(list).cpus_near_device(&machine.path(device));
    assert_eq!(near("0-7", NEAR), cpus("0-1"));
    assert_eq!(near("1-7", NEAR), cpus("1"));
    assert_eq!(near("3-7", NEAR), cpus("3"));
    machine.write(&format!("{FAR}/numa_node"), "5");
    assert_eq!(near("0-7", FAR), cpus("4-7"));
}

#[test]
fn a_thread_is_bound_near_its_memory() {
    let host = Topology::of_host();
    let (allowed, page) = (host.allowed_cpus(), vec![1u8; 4096]);
    assert_eq!(host.cpus_near_memory(0), allowed);
    let near = host.cpus_near_memory(page.as_ptr().addr());
    assert_eq!(near.intersection(&allowed), near);
    let one: CpuSet = near.iter().take(1).collect();
    let bind = || {
        host.bind_thread(&one).unwrap();
        let refused = host.bind_thread(&CpuSet::default()).unwrap_err();
        assert!(refused.to_string().contains("binding a thread"), "{refused}");
        CpuSet::of_thread().unwrap()
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(bind).join().unwrap()), one);
    assert_eq!(host.allowed_cpus(), allowed);
}
