// Calls both services over TLS with a token, and prints the results as JSON.
// Usage: node call.js PROTO_DIRECTORY WEATHER_ADDRESS COMPONENT_ADDRESS
import { readFileSync } from "node:fs";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const [protoDirectory, weatherAddress, componentAddress] = process.argv.slice(2);
const protoFiles = ["tracegrid/weather/v1/weather.proto", "tracegrid/components/v1/components.proto"];
const { tracegrid } = grpc.loadPackageDefinition(loadSync(protoFiles, { includeDirs: [protoDirectory], defaults: true }));

const credentials = grpc.credentials.createSsl(readFileSync(process.env.TRACEGRID_TLS_CA));
const metadata = new grpc.Metadata();
metadata.set("authorization", `Bearer ${process.env.TRACEGRID_TOKEN}`);
const weather = new tracegrid.weather.v1.WeatherService(weatherAddress, credentials);
const components = new tracegrid.components.v1.ComponentService(componentAddress, credentials);
const createComponents = promisify(components.createComponents.bind(components));

const request = { requestId: "node-1", components: [{ id: "M1" }, { id: "C1", parentId: "M1" }] };
const unauthenticatedCode = await createComponents(request).catch((error) => error.code);
await createComponents(request, metadata);
const subtree = await Array.fromAsync(components.getSubtree({ id: "M1" }, metadata));
const query = { points: [{ latitude: 50, longitude: 10 }], measures: ["t"] };
const months = await Array.fromAsync(weather.streamMonths(query, metadata));

console.log(
  JSON.stringify({
    unauthenticatedStatus: grpc.status[unauthenticatedCode],
    descendantIds: subtree.flatMap((response) => response.parts.map((component) => component.id)),
    temperatures: months.flatMap((response) => response.blocks.flatMap((month) => month.values)).slice(0, 2),
  }),
);
weather.close();
components.close();
