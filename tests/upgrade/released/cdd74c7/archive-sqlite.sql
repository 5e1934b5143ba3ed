BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE changes (
	node TEXT NOT NULL, 
	time BIGINT NOT NULL, 
	sequence BIGINT NOT NULL, 
	type TEXT NOT NULL, 
	device TEXT NOT NULL, 
	resource TEXT, 
	model TEXT, 
	holders TEXT NOT NULL, 
	message TEXT NOT NULL, 
	lost BIGINT NOT NULL, 
	PRIMARY KEY (node, time, sequence)
);
INSERT INTO "changes" VALUES('node-2',1798719568,1,'DeviceAdded','CARD-0','example.com/card','Simulated A100','[]','CARD-0 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719568,2,'DeviceAdded','CARD-1','example.com/card','Simulated A100','[]','CARD-1 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719568,1,'DeviceAdded','CARD-0','example.com/card','Simulated A100','[]','CARD-0 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719568,2,'DeviceAdded','CARD-1','example.com/card','Simulated A100','[]','CARD-1 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719598,3,'DeviceAdded','usb-10c4-ea60-0001A7','example.com/zigbee','10c4:ea60','[]','usb-10c4-ea60-0001A7 has appeared (10c4:ea60)',0);
INSERT INTO "changes" VALUES('node-1',1798719603,4,'DeviceRemoved','usb-10c4-ea60-0001A7','example.com/zigbee','10c4:ea60','[]','usb-10c4-ea60-0001A7 is gone',0);
INSERT INTO "changes" VALUES('node-2',1798719603,3,'DeviceAdded','usb-10c4-ea60-0001A7','example.com/zigbee','10c4:ea60','[]','usb-10c4-ea60-0001A7 has appeared (10c4:ea60)',0);
INSERT INTO "changes" VALUES('node-1',1798719608,5,'DeviceAdded','radio-1-2','example.com/radio','0403:6001','[]','radio-1-2 has appeared (0403:6001)',0);
INSERT INTO "changes" VALUES('node-1',1798719613,6,'DeviceRemoved','radio-1-2','example.com/radio','0403:6001','[]','radio-1-2 is gone',0);
INSERT INTO "changes" VALUES('node-1',1798719613,7,'DeviceAdded','radio-1-2','example.com/radio','0403:6001','[]','radio-1-2 has appeared (0403:6001)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,8,'DeviceAdded','SIM-4','example.com/shared','Simulated A100','[]','SIM-4 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,9,'DeviceAdded','SIM-5','example.com/shared','Simulated A100','[]','SIM-5 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,10,'DeviceAdded','SIM-0','example.com/sim-gpu','Simulated A100','[]','SIM-0 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,11,'DeviceAdded','SIM-1','example.com/sim-gpu','Simulated A100','[]','SIM-1 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,12,'DeviceAdded','SIM-2','example.com/sim-gpu','Simulated A100','[]','SIM-2 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,13,'DeviceAdded','SIM-3','example.com/sim-gpu','Simulated A100','[]','SIM-3 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719620,4,'DeviceAdded','SIM-4','example.com/shared','Simulated A100','[]','SIM-4 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719620,5,'DeviceAdded','SIM-5','example.com/shared','Simulated A100','[]','SIM-5 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719620,6,'DeviceAdded','SIM-0','example.com/sim-gpu','Simulated A100','[]','SIM-0 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719620,7,'DeviceAdded','SIM-1','example.com/sim-gpu','Simulated A100','[]','SIM-1 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719620,8,'DeviceAdded','SIM-2','example.com/sim-gpu','Simulated A100','[]','SIM-2 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719620,9,'DeviceAdded','SIM-3','example.com/sim-gpu','Simulated A100','[]','SIM-3 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,14,'DeviceAdded','MIG-00020007-aaaa-bbbb-cccc-ddddeeeeffff',NULL,'NVIDIA H100 80GB HBM3 MIG 1g.10gb','[]','MIG-00020007-aaaa-bbbb-cccc-ddddeeeeffff has appeared (NVIDIA H100 80GB HBM3 MIG 1g.10gb)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,15,'DeviceAdded','MIG-00020008-aaaa-bbbb-cccc-ddddeeeeffff',NULL,'NVIDIA H100 80GB HBM3 MIG 1g.10gb','[]','MIG-00020008-aaaa-bbbb-cccc-ddddeeeeffff has appeared (NVIDIA H100 80GB HBM3 MIG 1g.10gb)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,16,'DeviceAdded','GPU-00000000-1111-2222-3333-444455556666','example.com/gpu','NVIDIA H100 80GB HBM3','[]','GPU-00000000-1111-2222-3333-444455556666 has appeared (NVIDIA H100 80GB HBM3)',0);
INSERT INTO "changes" VALUES('node-1',1798719620,17,'DeviceAdded','GPU-00000002-1111-2222-3333-444455556666','example.com/gpu','NVIDIA H100 80GB HBM3','[]','GPU-00000002-1111-2222-3333-444455556666 has appeared (NVIDIA H100 80GB HBM3)',0);
INSERT INTO "changes" VALUES('node-2',1798719621,10,'DeviceAdded','OLD-0','example.com/spare','Simulated A100','[]','OLD-0 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719621,11,'DeviceAdded','OLD-1','example.com/spare','Simulated A100','[]','OLD-1 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719621,12,'DeviceAdded','OLD-2','example.com/spare','Simulated A100','[]','OLD-2 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-2',1798719621,13,'DeviceAdded','OLD-3','example.com/spare','Simulated A100','[]','OLD-3 has appeared (Simulated A100)',0);
INSERT INTO "changes" VALUES('node-1',1798719621,18,'DeviceAdded','sim6','squat.ai/card',NULL,'[]','sim6 has appeared',0);
INSERT INTO "changes" VALUES('node-1',1798719621,19,'DeviceAdded','sim7','squat.ai/card',NULL,'[]','sim7 has appeared',0);
INSERT INTO "changes" VALUES('node-2',1798719627,14,'DeviceRemoved','OLD-1','example.com/spare','Simulated A100','["test-b647f3fd/unplugged"]','OLD-1 is gone',0);
INSERT INTO "changes" VALUES('node-2',1798719627,15,'DeviceChanged','NEW-2','example.com/spare','Simulated A100','[]','NEW-2 changed: id from OLD-2 to NEW-2',0);
INSERT INTO "changes" VALUES('node-2',1798719627,16,'DeviceChanged','NEW-3','example.com/spare','Simulated A100','[]','NEW-3 changed: id from OLD-3 to NEW-3',0);
CREATE TABLE cursors (
	node TEXT NOT NULL, 
	history_uid TEXT, 
	sequence BIGINT, 
	complete_since BIGINT, 
	last_end BIGINT, 
	last_pod_uid TEXT, 
	PRIMARY KEY (node)
);
INSERT INTO "cursors" VALUES('node-2','22107daf-5f74-4d64-8330-039029d397aa',4,1798719563,1798719628,'1e31373a-813a-4e4a-8a8a-3edf68c387cc');
INSERT INTO "cursors" VALUES('node-1','0d644f85-4c3c-412d-99f2-44380b003c7d',11,1798719563,1798719628,'a89f8df2-b257-4e71-abe2-9af0c87aefba');
CREATE TABLE devices (
	id INTEGER NOT NULL, 
	node TEXT NOT NULL, 
	resource TEXT NOT NULL, 
	device TEXT NOT NULL, 
	model TEXT, 
	serial TEXT, 
	parent TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "devices" VALUES(1,'node-2','example.com/card','CARD-0','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(2,'node-1','example.com/card','CARD-1','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(3,'node-1','example.com/card','CARD-0','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(4,'node-1','example.com/zigbee','usb-10c4-ea60-0001A7','10c4:ea60','0001A7',NULL);
INSERT INTO "devices" VALUES(5,'node-2','example.com/zigbee','usb-10c4-ea60-0001A7','10c4:ea60','0001A7',NULL);
INSERT INTO "devices" VALUES(6,'node-1','example.com/radio','radio-1-2','0403:6001','OLD111',NULL);
INSERT INTO "devices" VALUES(7,'node-1','example.com/radio','radio-1-2','0403:6001','NEW222',NULL);
INSERT INTO "devices" VALUES(8,'node-1','example.com/sim-gpu','SIM-0','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(9,'node-2','example.com/sim-gpu','SIM-0','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(10,'node-2','example.com/sim-gpu','SIM-1','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(11,'node-1','example.com/shared','SIM-5','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(12,'node-1','example.com/shared','SIM-4','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(13,'node-1','squat.ai/card','sim7',NULL,NULL,NULL);
INSERT INTO "devices" VALUES(14,'node-1','example.com/gpu','GPU-00000000-1111-2222-3333-444455556666','NVIDIA H100 80GB HBM3','1654123007480',NULL);
INSERT INTO "devices" VALUES(15,'node-1','nvidia.com/mig-1g.10gb','MIG-00020008-aaaa-bbbb-cccc-ddddeeeeffff','NVIDIA H100 80GB HBM3 MIG 1g.10gb',NULL,'GPU-00000002-1111-2222-3333-444455556666');
INSERT INTO "devices" VALUES(16,'node-2','example.com/spare','OLD-0','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(17,'node-1','example.com/sim-gpu','SIM-1','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(18,'node-2','example.com/spare','OLD-1','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(19,'node-1','example.com/sim-gpu','SIM-2','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(20,'node-1','example.com/sim-gpu','SIM-3','Simulated A100',NULL,NULL);
INSERT INTO "devices" VALUES(21,'node-1','squat.ai/card','sim6',NULL,NULL,NULL);
CREATE TABLE holds (
	id INTEGER NOT NULL, 
	started_at BIGINT NOT NULL, 
	ended_at BIGINT NOT NULL, 
	pod_created_at BIGINT, 
	exit_code BIGINT, 
	digest BIGINT, 
	failed BOOLEAN NOT NULL, 
	start_estimated BOOLEAN NOT NULL, 
	end_estimated BOOLEAN NOT NULL, 
	vanished BOOLEAN NOT NULL, 
	node TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	pod TEXT NOT NULL, 
	pod_uid TEXT NOT NULL, 
	owner TEXT, 
	workload TEXT, 
	outcome TEXT, 
	containers TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "holds" VALUES(1,1798719568,1798719581,1798719568,NULL,-7270544958299150126,1,1,1,0,'node-2','team-a','rebooted','42945208-714a-4a19-af68-7510d5e00bd0',NULL,NULL,'Failed: UnexpectedAdmissionError','["main"]');
INSERT INTO "holds" VALUES(3,1798719582,1798719584,1798719582,NULL,7850123577816483908,1,0,0,0,'node-1','team-a','wrong-device','dd0334b9-1722-4d90-aa12-59f9b1e06648',NULL,NULL,'Failed: DeadlineExceeded','["main"]');
INSERT INTO "holds" VALUES(5,1798719585,1798719588,1798719585,3,6225330624909061809,1,0,0,0,'node-2','team-a','exits-3','476986da-386a-496d-ab57-6abac0f9a0ef',NULL,NULL,'Failed: Error, exit code 3','["main"]');
INSERT INTO "holds" VALUES(6,1798719585,1798719590,1798719585,NULL,3837111844602305513,0,0,0,0,'node-1','team-a','evicted','7af194d8-eeb1-4e9e-a51e-aa6f0185e31d',NULL,NULL,'Evicted','["main"]');
INSERT INTO "holds" VALUES(7,1798719582,1798719590,1798719581,NULL,8704629972221660092,0,0,0,0,'node-1','team-a','deleted','fec308b9-b74f-4c3b-a37c-5fee73200719',NULL,NULL,'Deleted','["main"]');
INSERT INTO "holds" VALUES(8,1798719591,1798719595,1798719591,143,7677170155196712781,1,0,0,0,'node-1','team-a','helper-exits-143','ed6b1f20-6be7-4cec-b6f0-556a248f93c1',NULL,NULL,'Failed: Error, exit code 143','["main"]');
INSERT INTO "holds" VALUES(9,1798719598,1798719601,1798719598,0,-4794370230136548920,0,0,0,0,'node-1','team-a','stick-on-node-1','9eae3681-965d-4698-9122-4a55035bf221',NULL,NULL,'Succeeded','["main"]');
INSERT INTO "holds" VALUES(10,1798719604,1798719606,1798719604,0,-4857236536933724909,0,0,0,0,'node-2','team-a','stick-on-node-2','24670b75-7d35-4236-ad32-ff683ea20bf3',NULL,NULL,'Succeeded','["main"]');
INSERT INTO "holds" VALUES(11,1798719608,1798719611,1798719608,0,-8940525041601179566,0,0,0,0,'node-1','team-a','before-swap','49d70160-5752-4460-864a-a686bb8a4a3e',NULL,NULL,'Succeeded','["main"]');
INSERT INTO "holds" VALUES(12,1798719614,1798719616,1798719614,0,-4484895900482749975,0,0,0,0,'node-1','team-a','after-swap','6faf348e-6c96-4454-97e6-eda045e23b26',NULL,NULL,'Succeeded','["main"]');
INSERT INTO "holds" VALUES(15,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-2','test-b647f3fd','plain','f2181843-c3b4-45ed-9c1e-1065b6652671',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(16,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-1','test-b647f3fd','replicas','d40f78f8-08e2-4755-a18f-15757053d167',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(17,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-1','test-b647f3fd','foreign','1c70603a-c845-4e82-baca-7a9e44887b62',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(18,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-1','test-b647f3fd','mig','2c15da6a-e967-4d86-a61f-2693e881ccec',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(19,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-1','test-b647f3fd','gpu','9f87746b-efb1-4a09-90e6-f1297ee2fdd0',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(20,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-2','test-b647f3fd','earlier-spec','bfcfee4a-f3ed-4375-993e-a792cfcc7c74',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(21,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-1','test-b647f3fd','pinned','df9e63a4-a957-4c26-b604-979bf520314b',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(22,1798719623,1099511627776,1798719623,NULL,NULL,0,0,0,0,'node-2','test-b647f3fd','unplugged','e60cb025-d210-4da3-9476-da131085a066',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(25,1798719625,1798719625,1798719625,0,4339187441718229153,0,0,0,0,'node-1','test-b647f3fd','succeeded','a200da3c-8a04-4a8c-bd1f-14ed0877d529',NULL,NULL,'Succeeded','["main"]');
INSERT INTO "holds" VALUES(26,1798719625,1798719625,1798719625,3,-4277601535515631894,1,0,0,0,'node-1','test-b647f3fd','failed','9f6f6f02-7db7-4a35-a72e-01ccdd0a7d0c',NULL,NULL,'Failed: Error, exit code 3','["main"]');
INSERT INTO "holds" VALUES(28,1798719622,1798719628,1798719622,NULL,-577708509448748458,0,0,0,0,'node-2','test-b647f3fd','first-on-node-2','1e31373a-813a-4e4a-8a8a-3edf68c387cc',NULL,NULL,'Deleted','["main"]');
INSERT INTO "holds" VALUES(29,1798719622,1798719628,1798719622,NULL,-577708509448748458,0,0,0,0,'node-1','test-b647f3fd','first-on-node-1','43548b75-af66-4c8e-bcc2-1333367eece7',NULL,NULL,'Deleted','["main"]');
INSERT INTO "holds" VALUES(30,1798719628,1099511627776,1798719627,NULL,NULL,0,0,0,0,'node-2','test-b647f3fd','pod-d98h9','22026abb-8b71-4b0f-aecf-4fa352d206d9',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(31,1798719628,1099511627776,1798719627,NULL,NULL,0,0,0,0,'node-1','test-b647f3fd','pod-8zs4w','87fec8d1-6ad0-4e35-b9b0-9b84cde6b38b',NULL,NULL,NULL,'["main"]');
INSERT INTO "holds" VALUES(32,1798719628,1798719628,1798719628,0,4050942826913953935,0,0,0,0,'node-1','test-b647f3fd','pod-nd2sc','a89f8df2-b257-4e71-abe2-9af0c87aefba',NULL,NULL,'Succeeded','["main"]');
CREATE TABLE label_keys (
	"key" TEXT NOT NULL
);
INSERT INTO "label_keys" VALUES('batch.kubernetes.io/job-name');
INSERT INTO "label_keys" VALUES('app.kubernetes.io/name');
INSERT INTO "label_keys" VALUES('job-name');
INSERT INTO "label_keys" VALUES('app');
CREATE TABLE labels (
	hold_id BIGINT NOT NULL, 
	position INTEGER NOT NULL, 
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (hold_id, position)
)
 WITHOUT ROWID

;
CREATE TABLE lapses (
	node TEXT, 
	since BIGINT, 
	until BIGINT NOT NULL
);
INSERT INTO "lapses" VALUES('node-2',NULL,1798719563);
INSERT INTO "lapses" VALUES('node-1',NULL,1798719563);
CREATE TABLE uses (
	hold_id BIGINT NOT NULL, 
	device_id BIGINT NOT NULL, 
	hold_started_at BIGINT NOT NULL, 
	started_at BIGINT NOT NULL, 
	ended_at BIGINT NOT NULL, 
	share DOUBLE NOT NULL, 
	memory_mib BIGINT, 
	position INTEGER NOT NULL, 
	estimated BOOLEAN NOT NULL, 
	PRIMARY KEY (hold_id, position)
)
 WITHOUT ROWID

;
INSERT INTO "uses" VALUES(1,1,1798719568,1798719568,1798719581,1.0,NULL,0,1);
INSERT INTO "uses" VALUES(3,3,1798719582,1798719582,1798719584,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(5,1,1798719585,1798719585,1798719588,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(6,3,1798719585,1798719585,1798719590,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(7,2,1798719582,1798719582,1798719590,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(8,3,1798719591,1798719591,1798719595,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(9,4,1798719598,1798719598,1798719601,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(10,5,1798719604,1798719604,1798719606,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(11,6,1798719608,1798719608,1798719611,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(12,7,1798719614,1798719614,1798719616,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(15,10,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(16,12,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(16,11,1798719623,1798719623,1099511627776,1.0,NULL,1,0);
INSERT INTO "uses" VALUES(17,13,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(18,15,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(19,14,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(20,16,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(21,17,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(22,18,1798719623,1798719623,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(25,19,1798719625,1798719625,1798719625,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(26,20,1798719625,1798719625,1798719625,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(28,9,1798719622,1798719622,1798719628,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(29,8,1798719622,1798719622,1798719628,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(30,9,1798719628,1798719628,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(31,8,1798719628,1798719628,1099511627776,1.0,NULL,0,0);
INSERT INTO "uses" VALUES(32,21,1798719628,1798719628,1798719628,1.0,NULL,0,0);
CREATE UNIQUE INDEX holds_by_uid ON holds (substr(pod_uid, 1, 253), node);
CREATE INDEX holds_by_pod ON holds (substr(pod, 1, 253));
CREATE INDEX holds_by_owner ON holds (substr(owner, 1, 253), started_at, ended_at);
CREATE INDEX holds_by_workload ON holds (substr(workload, 1, 253), started_at, ended_at) WHERE workload IS NOT NULL;
CREATE INDEX holds_by_namespace ON holds (substr(namespace, 1, 253), started_at, ended_at);
CREATE INDEX holds_by_node ON holds (substr(node, 1, 253), started_at, ended_at);
CREATE INDEX holds_by_start ON holds (started_at, ended_at);
CREATE INDEX holds_by_end ON holds (ended_at, node);
CREATE INDEX bare_holds ON holds (ended_at) WHERE pod_created_at IS NULL;
CREATE INDEX devices_by_node ON devices (node);
CREATE INDEX devices_by_device ON devices (substr(device, 1, 253));
CREATE INDEX devices_by_serial ON devices (substr(serial, 1, 253));
CREATE INDEX devices_by_parent ON devices (substr(parent, 1, 253));
CREATE INDEX uses_by_device ON uses (device_id, hold_started_at, ended_at);
CREATE INDEX uses_by_end ON uses (ended_at, started_at);
CREATE INDEX changes_by_time ON changes (time);
CREATE INDEX changes_by_device ON changes (substr(device, 1, 253), time);
CREATE INDEX lapses_by_node ON lapses (node, until);
COMMIT;
